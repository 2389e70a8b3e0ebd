"""Work out a job's next event from the scheduler's answer. The caller records it and acts."""

from datetime import datetime, timedelta

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.observing.dependencies import end_of_wait
from dunscaith.engine.observing.evidence import Supervisor, check_supervisor, gather
from dunscaith.engine.observing.notes import is_cancelled
from dunscaith.engine.observing.takeover import (
    is_left_to_heirs,
    is_restart_abandoned,
    lost_before_claim,
    takeover_wait,
)
from dunscaith.engine.queue_view import Accounts
from dunscaith.engine.submit_limit import reason_to_requeue
from dunscaith.errors import DunscaithError
from dunscaith.policy.classify import classify, success
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.records import events as e
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState
from dunscaith.spec.duration import format_duration
from dunscaith.spec.words import Action, Cause

# A cause that is only inferred waits for better evidence before it is recorded: for the nodes'
# reports, for the accounts to catch up, or for accounts that fail to come back.
REPORTS_TIMEOUT = timedelta(seconds=10)
ACCOUNTS_TIMEOUT = timedelta(minutes=1)
BROKEN_ACCOUNTS_TIMEOUT = timedelta(minutes=15)
# A supervisor that has to requeue its own job waits only this long.
REQUEUE_TIMEOUT = timedelta(seconds=1)
# A job with `queue: false` gets this long to start, since the scheduler tries some jobs only in
# its periodic cycle.
START_TIMEOUT = timedelta(seconds=90)


def observe(context: Context) -> e.Event | None:
    """Return the next event that the evidence calls for, or None if the record is up to date."""
    attempt, run = context.state.attempt, context.run
    if context.state.finished or not context.view_is_current:
        return None
    if context.view.error:
        return _success_unseen(context)
    if is_cancelled(context.view, context.state):
        return e.Cancelled()
    if context.record.is_waiting and context.state.first_attempt > 1:
        return end_of_wait(context)  # its ttl has not begun
    expired = expiry(context.job, context.state, context.now())
    if expired and not (attempt.claim and _supervisor(context, run) is Supervisor.GONE):
        return expired
    if context.record.is_waiting:
        return end_of_wait(context)
    if attempt.handle is None:
        return _hold_expired(context) if context.job.is_packed else _adoption(context)
    if run and run.phase is Phase.UNRECOGNISED:
        raise DunscaithError(f'the scheduler shows job {run.handle.id} as "{run.state}", which '
                             "this dunscaith does not know; nothing was done")  # fmt: skip
    if attempt.awaits_requeue:
        return _requeue_awaited(context)
    supervisor = _supervisor(context, run)
    if run is None or supervisor is Supervisor.GONE:
        return _over(context)
    if supervisor is Supervisor.SILENT:
        context.retry("a shim has lost contact with the supervisor")
    if attempt.missing_since:
        return e.Found()
    if attempt.claim:
        return None
    if node := lost_before_claim(context, run):
        return _first_node_lost(context, node)
    if attempt.via is Action.RESTART:
        return e.Widened(reason="its supervisor is gone") if is_restart_abandoned(context) else None
    return _hold_changed(context, run) or _hold_expired(context) or _blocked(context, run)


def expiry(job: ResolvedJob, state: JobState, now: datetime) -> e.Cancelled | None:
    """Return the event that cancels a job whose time to live has run out."""
    if not state.finished and (reason := job.lapse(state.opened_at, now)):
        return e.Cancelled(reason=reason)
    return None


def _success_unseen(context: Context) -> e.Event | None:
    """End the attempt as a success from its reports alone, while the scheduler is out of reach."""
    if not (context.state.attempt.claim and (ending := success(evidence := gather(context)))):
        return None
    return _conclude(context, ending, evidence)


def _adoption(context: Context) -> e.Event | None:
    """Find a job in the queue by its token, after sbatch's answer was lost."""
    token = context.state.attempt.token
    if token and (run := context.view.with_token(token)):
        return e.Submitted(token=token, handle=run.handle, adopted=True)
    return None


def _supervisor(context: Context, run: Run | None) -> Supervisor:
    """Find out whether a supervisor is still running the attempt. If not, the attempt is over."""
    if run is None or context.is_witness or run.phase is Phase.ENDED:
        return Supervisor.GONE
    if run.phase is Phase.ENDING:  # it may still be deciding, and its tasks saving
        return Supervisor.PRESENT
    is_requeued = run.restarts > context.state.attempt.restarts
    return Supervisor.GONE if is_requeued else check_supervisor(context)


def _requeue_awaited(context: Context) -> e.Event | None:
    """Check on a requeue that has been decided, and is not yet recorded as done."""
    evidence = gather(context)
    if evidence.restarted:
        return e.Requeued()
    if (decided := context.state.attempts[-2].end) and context.in_flight(decided):
        context.retry("another process is requeueing the job")
        return None
    return _unfulfilled(context, evidence, "the scheduler was not seen to requeue it")


def _unfulfilled(context: Context, evidence: Evidence, reason: str) -> e.Event:
    """Widen a restart or requeue that never happened to a resubmit, unless it was cancelled."""
    ending, before = classify(evidence), context.state.attempts[-2].end
    if ending.cause is Cause.CANCELLED and before and before.ending.cause is not Cause.CANCELLED:
        return _conclude(context, ending, evidence)
    return e.Widened(reason=reason)


def _first_node_lost(context: Context, node: str) -> e.Event:
    """Give up an allocation whose supervisor's node was lost before it claimed the attempt."""
    detail = f"{node}, which ran the supervisor, was lost before the attempt started"
    if context.state.attempt.via is Action.RESTART and not reason_to_requeue(context):
        return e.Widened(reason=detail)
    ending = Ending(cause=Cause.NODE_LOST, detail=detail, bad_nodes=(node,))
    return _conclude(context, ending, Evidence())


def _over(context: Context) -> e.Event | None:
    """Name the cause of an attempt that is over and decide, or wait for better evidence."""
    attempt, evidence = context.state.attempt, gather(context)
    ending = classify(evidence)
    if ending.cause and _may_be_cancelled(context, evidence):
        context.retry("the job is ending, and may have been cancelled")
        return None
    if timeout := _evidence_timeout(context, ending, evidence):
        waited = context.now() - (attempt.missing_since or context.now())
        if waited < timeout:
            context.retry("the cause of the attempt's end is not certain yet")
            return None if attempt.missing_since or context.is_witness else e.Missing()
    # A restart whose allocation has ended becomes a new job, unless none can be had.
    if attempt.via is Action.RESTART and not attempt.claim and not reason_to_requeue(context):
        return _unfulfilled(context, evidence, "the allocation is gone")
    return _conclude(context, ending, evidence)


def _may_be_cancelled(context: Context, evidence: Evidence) -> bool:
    """Tell whether the scheduler is ending the run for an unknown reason, which may be a cancel.

    The job's final state will tell.
    """
    # A preemption's grace, which only the queue has shown, can be cut short by a cancel.
    telling = (sign for sign in evidence.signs if sign.at is None or sign.explains_cancel)
    run, causes = context.run, {sign.cause for sign in telling}
    is_ending = run is not None and run.phase is Phase.ENDING and not evidence.restarted
    return is_ending and causes <= {Cause.OUT_OF_MEMORY}


def _evidence_timeout(context: Context, ending: Ending, evidence: Evidence) -> timedelta:
    """Return how long to wait for better evidence before this ending is recorded."""
    attempt, accounts = context.state.attempt, context.view.accounts
    if ending.cause is Cause.NODE_LOST and is_left_to_heirs(context, evidence):
        return takeover_wait(context.job)
    if not ending.inferred or _is_last_to_look(context):
        return timedelta()
    past = context.view.past_run(attempt.handle, attempt.token, attempt.restarts)
    if accounts is Accounts.NOT_KEPT or (past and past.phase is Phase.ENDED):
        return timedelta() if ending.cause is Cause.CANCELLED else REPORTS_TIMEOUT
    # If the queue lacks the job, and the accounts fail or show it alive, nothing is known of it.
    blind = context.run is None and (accounts is Accounts.FAILED or past is not None)
    return BROKEN_ACCOUNTS_TIMEOUT if blind else ACCOUNTS_TIMEOUT


def _is_last_to_look(context: Context) -> bool:
    """Tell whether the supervisor must decide now, since its job is to be requeued or is a pack.

    The accounts say nothing of a pack that runs on.
    """
    if not (context.is_witness and context.run and context.run.phase is Phase.RUNNING):
        return False
    record = context.record
    reported = record.disk.modified(
        record.paths.attempt(context.state.attempt.number).supervisor_report
    )
    has_waited = reported is not None and context.now() - reported >= REQUEUE_TIMEOUT
    return has_waited and bool(context.job.is_packed or reason_to_requeue(context))


def _hold_changed(context: Context, run: Run) -> e.Event | None:
    """Return the event for a hold or a release that was made outside dunscaith."""
    hold, known = context.state.hold, context.state.held_in_queue
    holder = run.holder if run.phase is Phase.PENDING else None
    if run.phase is Phase.ENDING:
        return None
    by_administrator = hold is not None and hold.actor is Actor.ADMINISTRATOR
    if holder is Actor.ADMINISTRATOR and not by_administrator:
        return _notice(context, Cause.HELD, "an administrator held the job", holder)
    if holder is Actor.USER and by_administrator:
        return _notice(context, Cause.HELD, "the owner may now release the hold", holder)
    if holder and not known and not hold:
        return _notice(context, Cause.HELD, "someone held the job outside dunscaith", holder)
    if hold and not holder and (known or by_administrator):
        return _notice(context, Cause.RELEASED, "someone released the job outside dunscaith", None)
    if known != bool(holder):
        return e.HoldSet(token=run.token, held=not known)
    return None


def _notice(context: Context, cause: Cause, detail: str, actor: Actor | None) -> e.Event:
    """Return the event for a hold or a release. It ends the attempt only if a rule escalates."""
    policy = context.job.policy
    position = policy.position(cause)
    if position is not None and policy.rules[position].action is Action.ESCALATE:
        return _conclude(context, Ending(cause=cause, detail=detail, actor=actor), Evidence())
    return e.Noticed(cause=cause, detail=detail, actor=actor)


def _hold_expired(context: Context) -> e.Event | None:
    hold = context.state.hold
    limit = context.job.hold_limit(hold.rule) if hold else None
    if hold and limit and context.now() - hold.since >= limit:
        return e.Escalated(reason=f"nobody released the hold within {format_duration(limit)}")
    return None


def _blocked(context: Context, run: Run) -> e.Event | None:
    """Return the event for a pending job that cannot start, or that can start again."""
    first = len(context.state.since_opening) == 1 and run.phase is Phase.PENDING
    if first and not (context.job.queue or context.state.hold):
        waited = context.now() - (context.state.attempt.submitted_at or context.now())
        if run.passed_over or waited > START_TIMEOUT:
            detail = f"it cannot start now, and queue is false: {run.reason}"
            return _conclude(context, Ending(cause=Cause.NO_CAPACITY, detail=detail), Evidence())
    if run.blocked and not context.state.hold:
        return no_capacity(context, run.reason)
    return e.Found() if context.state.attempt.no_capacity else None


def no_capacity(context: Context, detail: str) -> e.Event | None:
    """Return the event that ends the attempt, if a rule covers no-capacity, or else a notice."""
    if context.job.policy.position(Cause.NO_CAPACITY) is not None:
        return _conclude(context, Ending(cause=Cause.NO_CAPACITY, detail=detail), Evidence())
    if context.state.attempt.no_capacity != detail:
        return e.Noticed(cause=Cause.NO_CAPACITY, detail=detail)
    return None


def _conclude(context: Context, ending: Ending, evidence: Evidence) -> e.Event:
    from dunscaith.engine.observing.ending import conclude  # which `status` seldom needs

    return conclude(context, ending, evidence)
