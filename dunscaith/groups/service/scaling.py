"""Waiting requests to a number of replicas. No I/O."""

import re
from collections.abc import Sequence
from datetime import timedelta

from dunscaith.groups.service.record import Bounds

_WAITING = re.compile(
    r"^vllm:num_requests_waiting(?:\{.*\})? +([0-9]+(?:\.[0-9]+)?)\b", re.MULTILINE
)


def waiting_requests(metrics: str) -> float | None:
    """A server with several engines has a line for each."""
    values = _WAITING.findall(metrics)
    return sum(map(float, values)) if values else None


def next_count(
    bounds: Bounds, wanted: int, waiting: Sequence[float | None], steady: timedelta, idle: timedelta
) -> int:
    """One step at a time, and never to zero, from which no request could bring it back.

    `waiting` has each unfinished replica's metric, or None. `steady` is the time since the count
    last changed, and `idle` that since a request was last seen to wait.
    """
    known = [each for each in waiting if each is not None]
    if not known or steady < bounds.cool_down:
        return wanted
    if any(known):
        # One that is still starting may be all that is needed.
        return min(wanted + 1, bounds.max) if len(known) == len(waiting) else wanted
    return wanted - 1 if idle >= bounds.cool_down and wanted > max(bounds.min, 1) else wanted
