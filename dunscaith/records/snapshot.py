"""Copies a sweep's snapshot for each member, and finds the files that a job wrote in its own."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dunscaith.records.record import Record

# Python writes these by itself, and can write them again.
BYTECODE = "__pycache__"


def copy_for_member(record: Record) -> None:
    """Copy to a sweep's member each file of the sweep's snapshot that the member lacks."""
    member, own = record.job.member, record.paths.snapshot
    if not (member and record.job.snapshot) or record.disk.modified(_whole_mark(record)):
        return
    shared, draft = record.paths.root.job(member.sweep).snapshot, own.with_name(".copying")

    def present(directory: str, names: list[str]) -> list[str]:
        here = own / Path(directory).relative_to(shared)
        found = (name for name in names if os.path.lexists(here / name))
        return [name for name in found if not _are_directories(here / name, Path(directory, name))]

    def copy(source: str, target: str) -> None:
        draft.unlink(missing_ok=True)
        os.rename(shutil.copy2(source, draft), target)  # with the date that `written_files` needs

    try:
        shutil.copytree(shared, own, True, present, copy, dirs_exist_ok=True)
    except shutil.Error as error:
        _, _, reason = error.args[0][0]
        raise OSError(f"the sweep's snapshot cannot be copied: {reason}") from None
    record.disk.touch(_whole_mark(record))


def trim_copy(record: Record) -> None:
    """Free the space of the files that a finished member has not changed."""
    member, own = record.job.member, record.paths.snapshot
    if not (member and record.job.snapshot):
        return
    shared = record.paths.root.job(member.sweep).snapshot
    record.disk.remove(_whole_mark(record))
    for directory, _, names in os.walk(own):
        for path in (Path(directory, name) for name in names):
            with suppress(OSError):
                mine, theirs = path.lstat(), (shared / path.relative_to(own)).lstat()
                if (mine.st_size, mine.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns):
                    path.unlink()


def written_files(record: Record) -> Iterator[Path]:
    """Find the files that a job has made or changed in its snapshot.

    The snapshot was taken between the writing of job.json and that of the first event, so a file
    of any other date is the job's. So is a directory that cannot be looked into.
    """
    member = record.job.member
    origin = record.paths.root.job(member.sweep) if member else record.paths
    if not (record.job.snapshot and record.disk.modified(record.paths.snapshot)):
        return
    first, last = record.disk.modified(origin.job), record.disk.modified(origin.event(1))
    unread = [record.paths.snapshot]
    while unread:
        directory = unread.pop()
        if not os.access(directory, os.R_OK | os.X_OK):
            yield directory
            continue
        for path in directory.iterdir():
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode) and path.name != BYTECODE:
                unread.append(path)
            elif stat.S_ISREG(mode):
                date = record.disk.modified(path)
                if not (first and date and last and first <= date <= last):
                    yield path


def _whole_mark(record: Record) -> Path:
    """Return the file that marks a member's copy of the snapshot as complete."""
    return record.paths.snapshot.with_suffix(".whole")


def _are_directories(*paths: Path) -> bool:
    return all(path.is_dir() and not path.is_symlink() for path in paths)
