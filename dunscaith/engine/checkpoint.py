"""When a job last saved. This reads times under its checkpoint, and never contents."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from heapq import heappop, heappush
from stat import S_ISDIR
from threading import Event, Thread
from typing import TypeVar

MOST_ENTRIES = 50_000
# Seconds. A supervisor may have no more than three before the scheduler kills it.
LONGEST_LOOK = 1
# The kernel stamps files by a clock that moves in steps of up to this many seconds.
TICK = 0.02

T = TypeVar("T")


def is_unchanged(directory: str, since: datetime, left_out: Collection[str] = ()) -> bool:
    """False too where that cannot be seen."""
    moment = since.timestamp()
    return bool(_look(directory, left_out, lambda ts: not any(_is_newer(t, moment) for t in ts)))


def last_change(directory: str, left_out: Collection[str] = ()) -> datetime | None:
    """None for an empty directory, and where that cannot be seen."""
    newest = _look(directory, left_out, lambda times: max(times, default=None))
    return datetime.fromtimestamp(newest, UTC) if newest else None


def _look(root: str, left_out: Collection[str], judge: Callable[[Iterator[float]], T]) -> T | None:
    """None if the tree is too large, too slow or out of reach."""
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
    """Each entry's time of change, which unlike that of modification no copy or move keeps.

    The newest directories come first. The root's own time says only that it was made.
    """
    waiting, left = [(0.0, root)], MOST_ENTRIES
    skipped = (root, *filter(os.path.isdir, left_out))
    seen = {(stat.st_dev, stat.st_ino) for stat in map(os.stat, skipped)}
    while waiting:
        with os.scandir(heappop(waiting)[1]) as entries:
            for entry in entries:
                if (left := left - 1) < 0 or given_up.is_set():
                    raise TimeoutError
                dangling = entry.is_symlink() and not os.path.exists(entry)
                stat = entry.stat(follow_symlinks=not dangling)
                if (stat.st_dev, stat.st_ino) in seen:
                    continue
                yield stat.st_ctime
                if S_ISDIR(stat.st_mode):
                    seen.add((stat.st_dev, stat.st_ino))
                    heappush(waiting, (-stat.st_ctime, entry.path))


def _is_newer(time: float, since: float) -> bool:
    return time + (1 if time.is_integer() else TICK) > since
