"""Whether a job that comes after another may start."""

from enum import Enum, auto

from dunscaith.spec.words import State


class Verdict(Enum):
    MET = auto()
    NOT_YET = auto()
    NEVER = auto()


def judge(other: State, any_finish: bool) -> Verdict:
    """A person may yet resubmit a job that has escalated."""
    if other is State.SUCCEEDED or (any_finish and other.finished):
        return Verdict.MET
    return Verdict.NEVER if other in (State.FAILED, State.CANCELLED) else Verdict.NOT_YET
