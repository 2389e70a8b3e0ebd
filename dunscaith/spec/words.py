"""The job file's vocabulary: causes, actions and states."""

from enum import StrEnum
from typing import Final

# The `launcher` with which the command runs once, as sbatch would run it.
BATCH = "batch"
# The `stopSignal` with which there is only the stop file.
NO_SIGNAL = "none"
# What `notify` can tell of, besides the states.
IDLE: Final = "idle"


class Cause(StrEnum):
    PREEMPTED = "preempted"
    NODE_LOST = "node-lost"
    OUT_OF_MEMORY = "out-of-memory"
    TIME_LIMIT = "time-limit"
    NON_ZERO_EXIT = "non-zero-exit"
    LAUNCH_FAILED = "launch-failed"
    NO_CAPACITY = "no-capacity"
    HELD = "held"
    RELEASED = "released"
    REQUEUED = "requeued"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


class Action(StrEnum):
    RESTART = "restart"
    REQUEUE = "requeue"
    RESUBMIT = "resubmit"
    HOLD = "hold"
    ESCALATE = "escalate"

    @property
    def has_budget(self) -> bool:
        return self not in (Action.HOLD, Action.ESCALATE)


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    HELD = "held"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    ESCALATED = "escalated"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (State.PENDING, State.RUNNING, State.HELD)
