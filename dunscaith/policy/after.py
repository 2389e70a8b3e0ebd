"""Decides whether a job that comes after another job may start."""

from enum import Enum, auto

from dunscaith.spec.words import State


class Verdict(Enum):
    MET = auto()
    NOT_YET = auto()
    NEVER = auto()


def judge(other: State, any_finish: bool) -> Verdict:
    """Judge a dependency by the state of the awaited job.

    An escalated job counts as NOT_YET, since a person may still resubmit it.
    """
    if other is State.SUCCEEDED or (any_finish and other.finished):
        return Verdict.MET
    return Verdict.NEVER if other in (State.FAILED, State.CANCELLED) else Verdict.NOT_YET
