"""A job's snapshot once it has been taken: a member's own copy, and what a job wrote in it."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from dunscaith.records.record import Record

# Python writes these by itself, and can write them again.
BYTECODE = "__pycache__"


def copy_for_member(record: Record) -> None:
    """Give a sweep's member its own copy of the snapshot, unless an earlier attempt has."""
    member, own = record.job.member, record.paths.snapshot
    if not (member and record.job.snapshot) or record.disk.modified(own):
        return
    draft = own.with_name(f".{own.name}")
    record.disk.remove_tree(draft)
    try:
        # The files keep their dates, by which `written_files` knows them.
        shutil.copytree(record.paths.root.job(member.sweep).snapshot, draft, symlinks=True)
    except shutil.Error as error:
        record.disk.remove_tree(draft)
        _, _, reason = error.args[0][0]
        raise OSError(f"the sweep's snapshot cannot be copied: {reason}") from None
    record.disk.rename(draft, own)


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
