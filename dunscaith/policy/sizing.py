"""Works out what a job that has succeeded could ask for next time.

It only ever lowers a request, and leaves a margin, since too little costs a whole run.
"""

from collections.abc import Sequence
from datetime import timedelta
from math import ceil

from dunscaith.frozen import frozen
from dunscaith.policy.usage import Usage, total

MARGIN, TIME_MARGIN = 1.25, 1.5
# Mebibytes for the supervisor and srun, which count against the first node's memory.
OWN_MEMORY = 200
SHORTEST_TIME = timedelta(minutes=10)
# A request is worth changing only if it would shrink to this share, or less.
WORTHWHILE = 2 / 3


@frozen
class Size:
    """What one node needs, and for how long. Memory is in mebibytes."""

    cpus: int
    memory: int
    # None unless the GPUs could be read.
    gpus: int | None
    time: timedelta


def needed(jobs: Sequence[Sequence[Usage]], workers: int, warning: timedelta) -> Size | None:
    """Return a size that is enough for each of these jobs, given the usage of all its attempts.

    `warning` is how long before its time limit a job is told to stop.
    """
    attempts = [usage for job in jobs for usage in job]
    if (peaks := total(attempts)) is None:
        return None
    # Work between two samples is not seen, so a job is never told to do without a GPU.
    are_read = all(each.peak_gpus is not None for each in attempts)
    gpus = max(peaks.peak_gpus or 0, 1) if are_read else None
    memory = ceil(peaks.peak_memory_bytes / 2**20 * MARGIN) + OWN_MEMORY
    longest = max(sum(each.seconds for each in job) for job in jobs)
    minutes = ceil((longest * TIME_MARGIN + warning.total_seconds()) / 60)
    return Size(
        cpus=max(ceil(peaks.peak_cpus * MARGIN), workers, gpus or 1),
        memory=_round_up(memory, 100 if memory < 2000 else 1024),
        gpus=gpus,
        time=max(timedelta(minutes=_round_up(minutes, 5 if minutes < 120 else 30)), SHORTEST_TIME),
    )


def is_worthwhile(need: float, had: Sequence[float | None]) -> bool:
    """Tell whether `need` is well below each of the amounts that some jobs had."""
    return all(each is not None and need <= each * WORTHWHILE for each in had)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
