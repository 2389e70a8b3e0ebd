"""The gate: no command starts until its run has claimed the attempt in the record."""

from dataclasses import dataclass
from datetime import timedelta

from dunscaith.adapter import Allocation, Phase, Run
from dunscaith.engine.conclude import spoiled_nodes
from dunscaith.engine.sweep import is_retired
from dunscaith.engine.turn import Turn
from dunscaith.policy.nodes import choose
from dunscaith.records.events import Claimed, TurnedAway, Widened
from dunscaith.records.state import Attempt
from dunscaith.spec.words import Cause

# Between the end of a lease and the death of the processes that it covered.
LEASE_MARGIN = timedelta(seconds=2)


@dataclass(frozen=True)
class NotYet:
    reason: str
    # How long it will last, if that is known.
    seconds: float | None = None


def knock(turn: Turn, allocation: Allocation, token: str) -> Claimed | TurnedAway | NotYet:
    """Follows a pass, which has settled whatever earlier run it could. Raises OutrunError."""
    state, handle, restarts = turn.state, allocation.handle, allocation.restarts
    attempt, run = state.attempt, turn.sight.run(handle, token)
    me = Run(handle, token, Phase.RUNNING, "", restarts)
    if not (reason := _refusal(turn, me, run)):
        if attempt.handle == handle and restarts > attempt.restarts:
            return NotYet("the end of the run before this one is not settled")
        if run is None or run.phase is not Phase.RUNNING or run.restarts != restarts:
            return NotYet("the scheduler does not show this run as running")
        if not state.hold:
            return _wait(turn) or _claim(turn, allocation, run)
        reason = "the attempt is to be held"
        turn.record.commit(Widened(reason=reason))
    refusal = TurnedAway(token=token, handle=handle, restarts=restarts, reason=reason)
    turn.record.commit(refusal)
    return refusal


def _refusal(turn: Turn, me: Run, seen: Run | None) -> str | None:
    state, attempt = turn.state, turn.state.attempt
    if state.finished:
        return f"the job is already {state.state}"
    if is_retired(state, me):
        twin = attempt.token == me.token
        return "a twin of this job came first" if twin else "the job has moved on from this one"
    if attempt.handle == me.handle and me.restarts < attempt.restarts + bool(attempt.claim):
        return "this run has had its attempt"
    if seen and (seen.phase in (Phase.ENDING, Phase.ENDED) or seen.restarts > me.restarts):
        return "the scheduler has ended this run"
    return None


def _wait(turn: Turn) -> NotYet | None:
    attempt = turn.state.attempt
    for earlier in turn.state.attempts[:-1]:
        if waiting := _may_be_alive(turn, earlier):
            return waiting
    left = (attempt.opened_at + attempt.delay - turn.now()).total_seconds()
    return NotYet("backing off", left) if attempt.delay and left > 0 else None


def _may_be_alive(turn: Turn, attempt: Attempt) -> NotYet | None:
    end = attempt.end
    if not attempt.claim or not end or end.tasks_dead:
        return None
    run = turn.sight.run(attempt.handle, attempt.token)
    in_queue = run is not None and run.restarts == attempt.restarts
    alive = in_queue and run is not None and run.phase not in (Phase.ENDED, Phase.PENDING)
    # Whatever the cause, a node may have been cut off too. The scheduler gives such a node up
    # without knowing that it is dead, so only the lease tells.
    leased = turn.job.policy.leased
    if not alive and not leased:
        return None
    summary, tasks = turn.record.reports(attempt.number)
    if len(tasks) == turn.job.task_count or (summary and summary.tasks_dead):
        return None
    reason = f"tasks of attempt {attempt.number} may still be alive"
    if not leased or (alive and end.ending.cause not in (Cause.NODE_LOST, Cause.UNKNOWN)):
        return NotYet(reason)
    lease_end = end.at + turn.job.resilience.node_timeout + LEASE_MARGIN
    left = (lease_end - turn.now()).total_seconds()
    return NotYet(reason, left) if left > 0 else None


def _claim(turn: Turn, allocation: Allocation, run: Run) -> Claimed | NotYet:
    spoiled = spoiled_nodes(turn.state)
    allocated = [node for node in run.nodes if node not in spoiled]
    nodes = choose(allocated, turn.job.nodes, turn.state.bad_nodes, allocation.node)
    if len(nodes) < turn.job.nodes:
        turn.record.commit(Widened(reason="too few good nodes are left in the allocation"))
        return NotYet("the attempt needs a new allocation", 0)
    claim = Claimed(
        attempt=turn.state.attempt.number,
        token=run.token,
        handle=run.handle,
        restarts=run.restarts,
        supervisor_node=allocation.node,
        nodes=nodes,
        deadline=run.end,
    )
    turn.record.commit(claim)
    return claim
