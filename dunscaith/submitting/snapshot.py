"""Copies a job's working directory at submit, so that later edits never reach the job."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MOST_BYTES = 1 << 30
BLOCK_BYTES = 8 << 20

Progress = Callable[[int, int], None]
"""Is called with the bytes that have been copied, and their total."""

# Each .gitignore that applies, with its directory, the nearest first.
_Ignores = tuple[tuple[Path, "GitIgnoreSpec"], ...]


@frozen
class Snapshot:
    source: Path
    # Each directory comes before what is in it.
    entries: tuple[Path, ...]
    size: int

    def copy(self, target: Path, progress: Progress) -> None:
        target.mkdir()
        done = 0
        for entry in self.entries:
            copy = target / entry.relative_to(self.source)
            if entry.is_symlink():
                copy.symlink_to(self._destination(entry))
            elif entry.is_dir():
                copy.mkdir()
            else:
                with entry.open("rb") as old, copy.open("wb") as new:
                    while block := old.read(BLOCK_BYTES):
                        done += new.write(block)
                        progress(done, self.size)
                shutil.copymode(entry, copy)  # not the date, or a site's purge would remove it
            progress(done, self.size)

    def _destination(self, link: Path) -> str:
        """Return the target for a link's copy: the same file, but in the copy if that has it."""
        end = os.path.realpath(link)
        return os.path.relpath(end, link.parent) if Path(end).is_relative_to(self.source) else end


def plan_snapshot(work_dir: str, left_out: Collection[str | Path]) -> Snapshot:
    """List the files to copy, without those that git ignores. Raise as soon as they pass 1 GiB."""
    source = Path(work_dir).resolve()
    if not source.is_dir():
        raise BadInputError(f"there is no directory {work_dir} to take a snapshot of")
    skipped = {Path(each).resolve() for each in left_out}
    entries, size = [], 0
    for path, length in _walk(source, _parent_ignores(source), skipped):
        entries.append(path)
        if (size := size + length) > MOST_BYTES:
            raise BadInputError(
                f"a snapshot of {source} would pass the cap of 1 GiB, at "
                f"{path.relative_to(source)}; list data and checkpoints in .gitignore"
            )
    return Snapshot(source, tuple(entries), size)


def _walk(directory: Path, ignores: _Ignores, skipped: set[Path]) -> Iterator[tuple[Path, int]]:
    ignores = _read_gitignore(directory) + ignores
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        path, is_directory = Path(entry.path), entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or path in skipped or _is_ignored(path, is_directory, ignores):
            continue
        if is_directory:
            yield path, 0
            yield from _walk(path, ignores, skipped)
        elif entry.is_symlink() or entry.is_file():
            yield path, entry.stat(follow_symlinks=False).st_size


def _read_gitignore(directory: Path) -> _Ignores:
    from pathspec import GitIgnoreSpec

    path = directory / ".gitignore"
    if not path.is_file():
        return ()
    try:
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
        return ((directory, GitIgnoreSpec.from_lines(lines)),)
    except ValueError as error:
        raise BadInputError(f"{path}: {error}") from None


def _parent_ignores(source: Path) -> _Ignores:
    """Read the .gitignore files above `source` in its repository. None apply if they ignore it."""
    ignores: _Ignores = ()
    for directory in (source, *source.parents):
        ignores += _read_gitignore(directory) if directory != source else ()
        if (directory / ".git").exists():
            return () if _is_ignored(source, True, ignores) else ignores
    return ()


def _is_ignored(path: Path, is_directory: bool, ignores: _Ignores) -> bool:
    slash = "/" if is_directory else ""
    for directory, patterns in ignores:
        verdict = patterns.check_file(f"{path.relative_to(directory)}{slash}").include
        if verdict is not None:
            return verdict
    return False
