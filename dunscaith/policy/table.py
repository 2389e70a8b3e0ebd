"""The table of which actions can follow which causes."""

from collections.abc import Collection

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


def quickest_retry(causes: Collection[Cause], spare_nodes: int, keeps_id: bool) -> Action | None:
    """Return the action that runs a job again soonest after any of these causes, if one can.

    The scheduler delays a requeue, so that comes last unless the job is to keep its id.
    """
    actions = (RESTART, REQUEUE, RESUBMIT) if keeps_id else (RESTART, RESUBMIT, REQUEUE)
    return next((a for a in actions if all(is_possible(c, a, spare_nodes) for c in causes)), None)
