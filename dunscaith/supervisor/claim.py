"""Claims an attempt for a run of a Slurm job. No task starts until that claim is in the record.

The record accepts one claim for each attempt, which keeps duplicate or stale jobs from running it.
"""

from collections.abc import Callable
from datetime import timedelta

from dunscaith.adapter import Allocation, Phase, Run
from dunscaith.engine.advance import commit
from dunscaith.engine.context import Context
from dunscaith.engine.observing.bad_nodes import bad_in_allocation, find_bad_nodes
from dunscaith.engine.observing.ending import conclude
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.engine.queueing.cleanup import is_retired
from dunscaith.engine.submit_limit import current_limit, reason_to_requeue
from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Ending, Evidence
from dunscaith.policy.nodes import choose
from dunscaith.records.events import Claimed, TurnedAway, Widened
from dunscaith.records.reports import read_reports
from dunscaith.records.state import Attempt
from dunscaith.spec.words import Action, Cause


@frozen
class NotYet:
    """A reason to wait and then try again."""

    reason: str
    # How long to wait, if that is known.
    seconds: float | None = None


# Takes some nodes and the number that must answer. Returns the nodes that did not answer, or None
# if a signal interrupted the roll call.
RollCall = Callable[[set[str], int], set[str] | None]


def try_claim(
    context: Context, allocation: Allocation, token: str, roll_call: RollCall
) -> Claimed | TurnedAway | NotYet:
    """Record a claim or a refusal for this run, or say why it must wait.

    `context` comes from a pass, which has recorded the end of any earlier run that it could.
    Raise OutrunError if another process writes to the record first.
    """
    state, handle, restarts = context.state, allocation.handle, allocation.restarts
    attempt, run = state.attempt, context.view.run(handle, token)
    # A write can report an error and still succeed, so the claim may be ours already. Nobody else
    # would run that attempt.
    mine, author = attempt.claim, context.record.author
    if (
        mine
        and (mine.by, mine.handle, mine.restarts) == (author, handle, restarts)
        and not attempt.end
    ):
        return mine
    me = Run(handle, token, Phase.RUNNING, "", restarts)
    if not (reason := _reason_to_refuse(context, me, run)):
        if attempt.handle == handle and restarts > attempt.restarts:
            return NotYet("the end of the run before this one is not settled")
        if run is None or run.phase is not Phase.RUNNING or run.restarts != restarts:
            return NotYet("the scheduler does not show this run as running")
        if not state.hold:
            return reason_to_wait(context) or _claim(context, allocation, run, roll_call)
        reason = "the attempt is to be held"
        context.record.commit(Widened(reason=reason))
    refusal = TurnedAway(token=token, handle=handle, restarts=restarts, reason=reason)
    context.record.commit(refusal)
    return refusal


def _reason_to_refuse(context: Context, me: Run, seen: Run | None) -> str | None:
    """Return why this run must never start, if so. `seen` is the run as the queue shows it."""
    state, attempt = context.state, context.state.attempt
    if state.finished:
        return f"the job is already {state.state}"
    if is_retired(state, me):
        twin = attempt.token == me.token
        return "a twin of this job came first" if twin else "the job has moved on from this one"
    first_unused = attempt.restarts + 1 if attempt.claim else attempt.restarts
    if attempt.handle == me.handle and me.restarts < first_unused:
        return "this run has had its attempt"
    if seen and (seen.phase in (Phase.ENDING, Phase.ENDED) or seen.restarts > me.restarts):
        return "the scheduler has ended this run"
    return None


def reason_to_wait(context: Context) -> NotYet | None:
    """Return the wait for an earlier attempt's tasks to die or for a back-off to end, if any."""
    attempt = context.state.attempt
    for earlier in context.state.attempts[:-1]:
        if waiting := _may_be_alive(context, earlier):
            return waiting
    left = (attempt.opened_at + attempt.delay - context.now()).total_seconds()
    return NotYet("backing off", left) if attempt.delay and left > 0 else None


def _may_be_alive(context: Context, attempt: Attempt) -> NotYet | None:
    left = alive_for(context, attempt)
    if left == timedelta():
        return None
    reason = f"tasks of attempt {attempt.number} may still be alive"
    return NotYet(reason, None if left is None else left.total_seconds())


def _choose_nodes(
    context: Context, here: str, run: Run, roll_call: RollCall
) -> tuple[str, ...] | None:
    """Choose the attempt's nodes, or return None if a signal interrupts the roll call.

    A restart takes only nodes that reported on the last attempt, or that answer a roll call.
    """
    state, count, bad = context.state, context.job.nodes, find_bad_nodes(context)
    if context.job.is_batch:  # whose steps use the whole allocation
        count = len(run.nodes)
    spoiled = bad_in_allocation(state)
    usable = [node for node in run.nodes if node not in spoiled]
    nodes = choose(usable, count, bad, here)
    if state.attempt.via is not Action.RESTART or not context.job.resilience.spare_nodes:
        return nodes
    reports = read_reports(context.record, state.attempt.number - 1)
    unheard = {*usable} - {task.node for task in reports.tasks} - {here}
    if len(nodes) < count or unheard.isdisjoint(nodes):
        return nodes
    absent = roll_call(unheard, len(unheard.intersection(nodes)))
    if absent is None:
        return None
    return choose([node for node in usable if node not in absent], count, bad, here)


def _give_up_allocation(context: Context, reason: str) -> None:
    """Ask for a resubmit. Where sbatch is not allowed, end the attempt so that it is requeued."""
    if reason_to_requeue(context) and (limit := current_limit(context)) and not limit.is_count:
        commit(context, conclude(context, Ending(cause=Cause.NODE_LOST, detail=reason), Evidence()))
    else:
        context.record.commit(Widened(reason=reason))


def _claim(
    context: Context, allocation: Allocation, run: Run, roll_call: RollCall
) -> Claimed | NotYet:
    nodes = _choose_nodes(context, allocation.node, run, roll_call)
    if nodes is None:
        return NotYet("the scheduler has signalled the job", 0)
    if len(nodes) < max(context.job.nodes, len(run.nodes) if context.job.is_batch else 0):
        _give_up_allocation(context, "too few good nodes are left in the allocation")
        return NotYet("the attempt needs a new allocation", 0)
    claim = Claimed(
        attempt=context.state.attempt.number,
        token=run.token,
        handle=run.handle,
        restarts=run.restarts,
        supervisor_node=allocation.node,
        nodes=nodes,
        deadline=run.end,
        format=context.record.known_format,
    )
    context.record.commit(claim)
    return context.state.attempt.claim or claim  # the recorded one has its time
