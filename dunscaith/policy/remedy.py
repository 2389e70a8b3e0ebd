"""What would mend a job that has failed or escalated, where its last ending says."""

from dataclasses import dataclass
from datetime import timedelta

from dunscaith.policy.evidence import Ending
from dunscaith.spec.words import Cause

# The cluster's doing, so the same job may well get through the next time.
PASSING = frozenset({Cause.PREEMPTED, Cause.NODE_LOST, Cause.REQUEUED, Cause.UNKNOWN})


@dataclass(frozen=True)
class Time:
    """Of an attempt that ran out of it."""

    had: timedelta
    longest: timedelta | None
    # Another attempt would go on from where this one stopped.
    resumes: bool


@dataclass(frozen=True)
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
    is_nodes_fault = ending.cause is Cause.LAUNCH_FAILED and ending.bad_nodes
    return Remedy() if time or is_nodes_fault or ending.cause in PASSING else None
