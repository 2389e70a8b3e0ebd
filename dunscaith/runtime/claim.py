"""May this run start? No command does until its run has claimed the attempt in the record."""

from dataclasses import dataclass
from datetime import timedelta

from dunscaith.adapter import Allocation, Phase, Run
from dunscaith.engine.cleanup import is_retired
from dunscaith.engine.context import Context
from dunscaith.engine.ending import spoiled_nodes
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


def try_claim(
    context: Context, allocation: Allocation, token: str
) -> Claimed | TurnedAway | NotYet:
    """Follows a pass, which has settled whatever earlier run it could. Raises OutrunError."""
    state, handle, restarts = context.state, allocation.handle, allocation.restarts
    attempt, run = state.attempt, context.view.run(handle, token)
    me = Run(handle, token, Phase.RUNNING, "", restarts)
    if not (reason := _refusal(context, me, run)):
        if attempt.handle == handle and restarts > attempt.restarts:
            return NotYet("the end of the run before this one is not settled")
        if run is None or run.phase is not Phase.RUNNING or run.restarts != restarts:
            return NotYet("the scheduler does not show this run as running")
        if not state.hold:
            return _wait(context) or _claim(context, allocation, run)
        reason = "the attempt is to be held"
        context.record.commit(Widened(reason=reason))
    refusal = TurnedAway(token=token, handle=handle, restarts=restarts, reason=reason)
    context.record.commit(refusal)
    return refusal


def _refusal(context: Context, me: Run, seen: Run | None) -> str | None:
    state, attempt = context.state, context.state.attempt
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


def _wait(context: Context) -> NotYet | None:
    attempt = context.state.attempt
    for earlier in context.state.attempts[:-1]:
        if waiting := _may_be_alive(context, earlier):
            return waiting
    left = (attempt.opened_at + attempt.delay - context.now()).total_seconds()
    return NotYet("backing off", left) if attempt.delay and left > 0 else None


def _may_be_alive(context: Context, attempt: Attempt) -> NotYet | None:
    end = attempt.end
    if not attempt.claim or not end or end.tasks_dead:
        return None
    run = context.view.run(attempt.handle, attempt.token)
    in_queue = run is not None and run.restarts == attempt.restarts
    alive = in_queue and run is not None and run.phase not in (Phase.ENDED, Phase.PENDING)
    # Whatever the cause, a node may have been cut off too. The scheduler gives such a node up
    # without knowing that it is dead, so only the lease tells.
    leased = context.job.policy.leased
    if not alive and not leased:
        return None
    summary, tasks = context.record.reports(attempt.number)
    if len(tasks) == context.job.task_count or (summary and summary.tasks_dead):
        return None
    reason = f"tasks of attempt {attempt.number} may still be alive"
    if not leased or (alive and end.ending.cause not in (Cause.NODE_LOST, Cause.UNKNOWN)):
        return NotYet(reason)
    lease_end = end.at + context.job.resilience.node_timeout + LEASE_MARGIN
    left = (lease_end - context.now()).total_seconds()
    return NotYet(reason, left) if left > 0 else None


def _claim(context: Context, allocation: Allocation, run: Run) -> Claimed | NotYet:
    spoiled = spoiled_nodes(context.state)
    allocated = [node for node in run.nodes if node not in spoiled]
    nodes = choose(allocated, context.job.nodes, context.state.bad_nodes, allocation.node)
    if len(nodes) < context.job.nodes:
        context.record.commit(Widened(reason="too few good nodes are left in the allocation"))
        return NotYet("the attempt needs a new allocation", 0)
    claim = Claimed(
        attempt=context.state.attempt.number,
        token=run.token,
        handle=run.handle,
        restarts=run.restarts,
        supervisor_node=allocation.node,
        nodes=nodes,
        deadline=run.end,
    )
    context.record.commit(claim)
    return claim
