"""Whether a job has saved anything. This reads times under its checkpoint, and never contents."""

import os
from contextlib import suppress
from datetime import datetime
from heapq import heappop, heappush
from stat import S_ISDIR
from threading import Event, Thread

MOST_ENTRIES = 50_000
# Seconds. A supervisor may have no more than three before the scheduler kills it.
LONGEST_LOOK = 1
# The kernel stamps files by a clock that moves in steps of up to this many seconds.
TICK = 0.02


def is_unchanged(directory: str, since: datetime) -> bool:
    """False too where that cannot be seen: the tree is too large, too slow or out of reach."""
    unchanged, given_up = Event(), Event()

    def look() -> None:
        with suppress(OSError):
            if _is_all_older(directory, since.timestamp(), given_up):
                unchanged.set()

    # A file system that hangs keeps only this thread.
    (thread := Thread(target=look, daemon=True)).start()
    thread.join(LONGEST_LOOK)
    given_up.set()
    return unchanged.is_set()


def _is_all_older(root: str, since: float, given_up: Event) -> bool:
    """The newest directories come first. The root's own time says only that it was made."""
    waiting, seen, left = [(0.0, root)], set[tuple[int, int]](), MOST_ENTRIES
    while waiting:
        with os.scandir(heappop(waiting)[1]) as entries:
            for entry in entries:
                dangling = entry.is_symlink() and not os.path.exists(entry)
                stat = entry.stat(follow_symlinks=not dangling)
                if (left := left - 1) < 0 or given_up.is_set() or _is_newer(stat, since):
                    return False
                if S_ISDIR(stat.st_mode) and (stat.st_dev, stat.st_ino) not in seen:
                    seen.add((stat.st_dev, stat.st_ino))
                    heappush(waiting, (-stat.st_ctime, entry.path))
    return True


def _is_newer(stat: os.stat_result, since: float) -> bool:
    """Unlike the time of modification, this one is not kept by a copy or a move."""
    whole_seconds = stat.st_ctime.is_integer()
    return stat.st_ctime + (1 if whole_seconds else TICK) > since
