"""Chooses a service's count of replicas from the requests that wait. It does no I/O."""

import re
from collections.abc import Sequence
from datetime import timedelta

from dunscaith.groups.service.record import Bounds

_WAITING = re.compile(
    r"^vllm:num_requests_waiting(?:\{.*\})? +([0-9]+(?:\.[0-9]+)?)\b", re.MULTILINE
)


def waiting_requests(metrics: str) -> float | None:
    """Sum vLLM's metric of waiting requests, which has a line for each engine. None if absent."""
    values = _WAITING.findall(metrics)
    return sum(map(float, values)) if values else None


def next_count(
    bounds: Bounds,
    wanted: int,
    waiting: Sequence[float | None],
    since_change: timedelta,
    since_busy: timedelta,
) -> int:
    """Return the next count: one more or one fewer at most, and never zero.

    From zero no request could bring the service back. `waiting` has each unfinished replica's
    metric, or None. `since_busy` is the time since a request was last seen to wait.
    """
    known = [each for each in waiting if each is not None]
    if not known or since_change < bounds.cool_down:
        return wanted
    if any(known):
        # A replica that is still starting may be all that is needed.
        return min(wanted + 1, bounds.max) if len(known) == len(waiting) else wanted
    return wanted - 1 if since_busy >= bounds.cool_down and wanted > max(bounds.min, 1) else wanted
