"""The table of which actions can follow which causes."""

from dunscaith.spec.words import Action, Cause

RESTART, REQUEUE, RESUBMIT, HOLD, ESCALATE = (
    Action.RESTART,
    Action.REQUEUE,
    Action.RESUBMIT,
    Action.HOLD,
    Action.ESCALATE,
)

# fmt: off
POSSIBLE: dict[Cause, frozenset[Action]] = {
    Cause.PREEMPTED:     frozenset({         REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.NODE_LOST:     frozenset({RESTART, REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.OUT_OF_MEMORY: frozenset({RESTART, REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.TIME_LIMIT:    frozenset({         REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.NON_ZERO_EXIT: frozenset({RESTART, REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.LAUNCH_FAILED: frozenset({RESTART, REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.NO_CAPACITY:   frozenset({                  RESUBMIT, HOLD, ESCALATE}),
    Cause.HELD:          frozenset({                                  ESCALATE}),
    Cause.RELEASED:      frozenset({                                  ESCALATE}),
    Cause.REQUEUED:      frozenset({         REQUEUE,           HOLD, ESCALATE}),
    Cause.CANCELLED:     frozenset({         REQUEUE, RESUBMIT, HOLD, ESCALATE}),
    Cause.UNKNOWN:       frozenset({                  RESUBMIT, HOLD, ESCALATE}),
}
# fmt: on


def is_possible(cause: Cause, action: Action, spare_nodes: int) -> bool:
    if cause is Cause.NODE_LOST and action is RESTART:
        return spare_nodes > 0
    return action in POSSIBLE[cause]
