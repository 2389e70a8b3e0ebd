"""Every file-system operation that the record relies on.

NFS, Lustre and GPFS all get these operations right: they take no lock, append to no shared file,
and do not trust the error of a failed link. Reads are current, although an NFS client remembers for
up to a minute that a name was absent and when a file last changed.
"""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

CLOCK_LIFETIME = 60

T = TypeVar("T")


class Disk:
    def __init__(self) -> None:
        self._clock: tuple[float, float] | None = None

    def read(self, path: Path) -> bytes | None:
        try:
            with open(path, "rb", buffering=0, opener=_without_blocking) as file:
                return file.read() or b""
        except FileNotFoundError:
            return None

    def last_bytes(self, path: Path, size: int) -> bytes:
        """Read the end of a file.

        Anything but a regular file reads as empty, since a job's own processes can replace the
        file.
        """
        try:
            regular = stat.S_ISREG(_look_up(os.stat, path).st_mode)
        except OSError:
            if not path.is_symlink():
                raise
            regular = False
        if not regular:
            return b""
        with open(path, "rb", opener=_without_blocking) as file:
            length = file.seek(0, os.SEEK_END)
            return file.read(length - file.seek(max(length - size, 0)))

    def tail(self, path: Path, size: int) -> str:
        """Return the end of a log as text, or an empty string if the log cannot be read."""
        try:
            return self.last_bytes(path, size).decode(errors="replace")
        except (OSError, ValueError):
            return ""

    def entries(self, directory: Path) -> list[str] | None:
        """List a directory without its hidden drafts. Return None if the directory is absent."""
        try:
            return [name for name in _look_up(os.listdir, directory) if not name.startswith(".")]
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return [] if error.errno != errno.ENOENT or directory.is_symlink() else None

    def names(self, directory: Path) -> list[str]:
        return self.entries(directory) or []

    def modified(self, path: Path) -> datetime | None:
        return _time_of(path, lambda status: status.st_mtime)

    def linked(self, path: Path) -> datetime | None:
        """Return the ctime: a time by which the file had its name, perhaps long after its mtime."""
        return _time_of(path, lambda status: status.st_ctime)

    def owner(self, path: Path) -> int | None:
        try:
            return _look_up(os.stat, path).st_uid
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

    def discard(self, path: Path) -> None:
        """Remove a file that does no harm if it stays."""
        with suppress(OSError):
            self.remove(path)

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
        except OSError:
            self.discard(draft)
            raise

    def append(self, path: Path, data: bytes) -> None:
        """Append to a log. This is safe only for a log that a single host writes."""
        with open(path, "ab", opener=_without_blocking) as file:
            file.write(data)

    def write_cache(self, path: Path, data: bytes) -> None:
        """Replace a file without syncing it, for a cache that a crash may leave damaged."""
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                file.write(data)
            draft.replace(path)
        except OSError:
            self.discard(draft)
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
            self.discard(draft)
            raise OSError(error.errno, error.strerror, str(path)) from None
        return draft

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)
        self._sync(target.parent)

    def link(self, source: Path, target: Path) -> None:
        os.link(source, target)
        self._sync(target.parent)

    def now(self, probe: Path) -> datetime:
        """Return the file server's time, the one clock that every host of a root shares."""
        if self._clock is None or time.monotonic() - self._clock[0] > CLOCK_LIFETIME:
            # If the root cannot be written, extrapolate the last reading, or use this host's clock.
            with suppress(OSError):
                self.touch(probe)
                self._clock = (time.monotonic(), probe.stat().st_mtime)
        read_at, reading = self._clock or (time.monotonic(), time.time())
        return datetime.fromtimestamp(reading + time.monotonic() - read_at, UTC)

    def _sync(self, directory: Path) -> None:
        # Some network file systems refuse this, having made the entry durable already.
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _time_of(path: Path, pick: Callable[[os.stat_result], float]) -> datetime | None:
    try:
        return datetime.fromtimestamp(pick(_look_up(current_status, path)), UTC)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _without_blocking(path: str | Path, flags: int) -> int:
    """Open a file with O_NONBLOCK, since a FIFO in its place would block for ever."""
    return _look_up(lambda each: os.open(each, flags | os.O_NONBLOCK, 0o644), Path(path))


def _look_up(call: Callable[[Path], T], path: Path) -> T:
    """Call a function on a path, and try again past the NFS cache if the path seems absent."""
    try:
        return call(path)
    except FileNotFoundError:
        _revalidate(path.parent)
    return call(path)


def _revalidate(directory: Path) -> None:
    """Open a directory, which makes an NFS client ask the server whether its names changed."""
    try:
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        if directory != directory.parent:
            _revalidate(directory.parent)
    except OSError:
        pass


def current_status(path: Path) -> os.stat_result:
    """Stat a file by opening it, since NFS may answer a plain `lstat` from its cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        raise
    except OSError:  # a symbolic link, or another user's file
        return path.lstat()
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def publish(disk: Disk, path: Path, data: bytes) -> bool:
    """Create `path` unless it exists, and return whether it holds this data.

    NFS can report an error for a link that it has made, so the content decides who won. Racing
    writers must therefore write different content, which is what an event's nonce is for.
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
        disk.discard(draft)
    return True
