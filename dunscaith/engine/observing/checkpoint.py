"""Find when a job last saved, from the times of change of the files under its checkpoint."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from heapq import heappop, heappush
from itertools import islice
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from threading import Event, Thread
from typing import TypeVar

from dunscaith.engine.observing.not_saves import UNFINISHED_MARK, is_left_out, is_log
from dunscaith.records.disk import current_status

MOST_ENTRIES = 50_000
# So many files are opened, to see past an NFS client's cache when they were rewritten in place.
MOST_OPENED = 100
# Seconds. A supervisor may have no more than three before the scheduler kills it.
LONGEST_LOOK = 1
# The kernel stamps files by a clock that moves in steps of up to this many seconds.
TICK = 0.02

T = TypeVar("T")


def is_unchanged(directory: str, since: datetime, left_out: Collection[str] = ()) -> bool:
    """Tell whether nothing has been saved since a time. Return False if that cannot be seen."""
    moment = since.timestamp()
    return bool(_look(directory, left_out, lambda ts: not any(_is_newer(t, moment) for t in ts)))


def last_change(directory: str, left_out: Collection[str] = ()) -> datetime | None:
    """Return the time of the last save, or None if there is none or it cannot be seen."""
    newest = _look(directory, left_out, lambda times: max(times, default=None))
    return datetime.fromtimestamp(newest, UTC) if newest else None


def _look(root: str, left_out: Collection[str], judge: Callable[[Iterator[float]], T]) -> T | None:
    """Apply `judge` to the saves' times. Return None if the tree is too large, slow or absent."""
    verdicts, given_up = list[T](), Event()

    def look() -> None:
        with suppress(OSError):
            verdicts.append(judge(_times(root, left_out, given_up)))

    # A file system that hangs keeps only this thread.
    (thread := Thread(target=look, daemon=True)).start()
    thread.join(LONGEST_LOOK)
    given_up.set()
    return next(iter(verdicts), None)


def _times(root: str, left_out: Collection[str], given_up: Event) -> Iterator[float]:
    """Yield each saved file's ctime. Unlike the mtime, a copy cannot keep an old one.

    The newest directories come first. A directory's own time counts only if it was renamed, which
    is how many saves end. Otherwise it says no more than that something in it came or went.
    """
    waiting, left, opened = [(0.0, "", 0.0)], MOST_ENTRIES, 0
    skipped = (root, *filter(os.path.isdir, left_out))
    seen = {(stat.st_dev, stat.st_ino) for stat in map(os.stat, skipped)}
    while waiting:
        _, directory, renamed = heappop(waiting)
        with os.scandir(root + directory) as listing:
            entries = list(islice(listing, left + 1))
        if (left := left - len(entries)) < 0:
            raise TimeoutError
        if directory and any(entry.name == UNFINISHED_MARK for entry in entries):
            continue
        for entry in entries:
            if given_up.is_set():
                raise TimeoutError
            if is_left_out(path := f"{directory}/{entry.name}"):
                continue
            dangling = entry.is_symlink() and not os.path.exists(entry)
            stat = entry.stat(follow_symlinks=not dangling)
            if entry.is_file(follow_symlinks=False) and (opened := opened + 1) <= MOST_OPENED:
                stat = current_status(Path(entry))
            if not S_ISDIR(stat.st_mode):
                if not (S_ISREG(stat.st_mode) and is_log(root, path)):
                    yield max(stat.st_ctime, renamed)
            elif (stat.st_dev, stat.st_ino) not in seen:
                seen.add((stat.st_dev, stat.st_ino))
                moved = stat.st_ctime if stat.st_ctime_ns != stat.st_mtime_ns else 0
                heappush(waiting, (-stat.st_ctime, path, max(moved, renamed)))


def _is_newer(time: float, since: float) -> bool:
    """Tell whether a file's time may be after `since`, given how coarsely files are stamped."""
    return time + (1 if time.is_integer() else TICK) > since
