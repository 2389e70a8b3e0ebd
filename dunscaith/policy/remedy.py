"""Suggests how to resubmit a job that has failed or escalated, from its last ending."""

from datetime import timedelta

from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Ending
from dunscaith.spec.words import Cause

# The cluster caused these, so the same job may well succeed next time.
TRANSIENT = frozenset({Cause.PREEMPTED, Cause.NODE_LOST, Cause.REQUEUED, Cause.UNKNOWN})


@frozen
class Time:
    """The time limit that an attempt ran out of, and the longest that the site allows."""

    had: timedelta
    longest: timedelta | None
    # Another attempt would go on from where this one stopped.
    resumes: bool


@frozen
class Remedy:
    """A resubmit, with these changes if any."""

    more_memory: bool = False
    time_limit: timedelta | None = None


def remedy(ending: Ending, time: Time | None) -> Remedy | None:
    if ending.host_out_of_memory:
        return Remedy(more_memory=True)
    if time and not time.resumes:
        longer = min(2 * time.had, time.longest or timedelta.max)
        return Remedy(time_limit=longer) if longer > time.had else None
    return Remedy() if time or ending.bad_nodes or ending.cause in TRANSIENT else None
