"""Every file-system operation that the record relies on.

They are the ones that NFS, Lustre and GPFS all get right: no lock, no append, and no trust in
what a failed link says.
"""

import os
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

CLOCK_LIFETIME = 60


class Disk:
    def __init__(self) -> None:
        self._clock: tuple[float, float] | None = None

    def read(self, path: Path) -> bytes | None:
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def tail(self, path: Path, size: int) -> str:
        """The end of a log, or nothing if there is none."""
        try:
            with path.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
                return file.read(size).decode(errors="replace")
        except (FileNotFoundError, PermissionError):
            return ""

    def names(self, directory: Path) -> list[str]:
        """The entries of a directory, less files that are still being written."""
        try:
            return [name for name in os.listdir(directory) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def modified(self, path: Path) -> datetime | None:
        try:
            return datetime.fromtimestamp(path.stat().st_mtime, UTC)
        except FileNotFoundError:
            return None

    def owner(self, path: Path) -> int | None:
        try:
            return path.stat().st_uid
        except FileNotFoundError:
            return None

    def make_directory(self, path: Path, mode: int = 0o755) -> None:
        if not path.parent.is_dir():
            self.make_directory(path.parent)
        with suppress(FileExistsError):
            path.mkdir(mode)
            self._sync(path.parent)

    def touch(self, path: Path) -> None:
        path.touch(0o644)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def remove_tree(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        if os.path.isdir(path):
            import subprocess  # here, since every command imports this module

            # A job can leave directories that even their owner may not write.
            subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True)
            shutil.rmtree(path, ignore_errors=True)

    def write(self, path: Path, data: bytes, mode: int = 0o644) -> None:
        """Replace a file, so that a reader sees all of the old or all of the new."""
        draft = self.draft(path, data, mode)
        try:
            self.rename(draft, path)
        finally:
            self.remove(draft)

    def jot(self, path: Path, data: bytes) -> None:
        """Replace a cache, which a crash may leave damaged."""
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                file.write(data)
            draft.replace(path)
        except OSError:
            self.remove(draft)
            raise

    def draft(self, path: Path, data: bytes, mode: int = 0o644) -> Path:
        """Write and sync a hidden file beside `path`."""
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self.remove(draft)
            raise OSError(error.errno, error.strerror, str(path)) from None
        return draft

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)
        self._sync(target.parent)

    def link(self, source: Path, target: Path) -> None:
        os.link(source, target)
        self._sync(target.parent)

    def now(self, probe: Path) -> datetime:
        """The file server's time: the one clock that every host of a root shares."""
        if self._clock is None or time.monotonic() - self._clock[0] > CLOCK_LIFETIME:
            self.touch(probe)
            self._clock = (time.monotonic(), probe.stat().st_mtime)
        read_at, reading = self._clock
        return datetime.fromtimestamp(reading + time.monotonic() - read_at, UTC)

    def _sync(self, directory: Path) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            # Some network file systems refuse this, having made the entry durable already.
            with suppress(OSError):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(disk: Disk, path: Path, data: bytes) -> bool:
    """Create `path` unless it exists, and say whether it holds this data.

    NFS can answer a link with an error although it was made, so the content decides who won.
    Racing writers must therefore differ in it, which is what an event's nonce is for.
    """
    draft = disk.draft(path, data)
    try:
        disk.link(draft, path)
    except OSError:
        found = disk.read(path)
        if found is None:
            raise
        return found == data
    finally:
        disk.remove(draft)
    return True
