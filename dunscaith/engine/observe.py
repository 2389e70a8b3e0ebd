"""What the scheduler's answer means for the current attempt. Reads, and changes nothing."""

from datetime import datetime, timedelta

from dunscaith.adapter import Phase, Run
from dunscaith.engine.conclude import conclude
from dunscaith.engine.evidence import gather, is_deserted
from dunscaith.engine.sight import Accounts
from dunscaith.engine.turn import Turn
from dunscaith.errors import DunscaithError
from dunscaith.policy.classify import classify, success
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.records import events as e
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState
from dunscaith.spec.duration import format_duration
from dunscaith.spec.words import Action, Cause

# How long an ending that rests on what is missing waits for more, and for what.
LATE_REPORTS = timedelta(seconds=10)
LATE_ACCOUNTS = timedelta(minutes=1)
BROKEN_ACCOUNTS = timedelta(minutes=15)
# For the scheduler to try a job that will not queue. It starts some only in a periodic pass.
FIRST_TRY = timedelta(seconds=90)


def observe(turn: Turn) -> e.Event | None:
    """The next event that the evidence calls for."""
    attempt, run = turn.state.attempt, turn.run
    if turn.state.finished or not turn.fresh:
        return None
    if turn.sight.error:
        return _success_unseen(turn)
    expired = expiry(turn.job, turn.state, turn.now())
    if expired and not (attempt.claim and (run is None or _is_over(turn, run))):
        return expired
    if attempt.handle is None:
        return _adoption(turn)
    if run and run.phase is Phase.UNRECOGNISED:
        raise DunscaithError(f'the scheduler shows job {run.handle.id} as "{run.state}", which '
                             "this dunscaith does not know; nothing was done")  # fmt: skip
    if attempt.awaits_requeue:
        return _requeue_awaited(turn)
    if run is None or _is_over(turn, run):
        return _over(turn)
    if attempt.missing_since:
        return e.Found()
    if attempt.claim or attempt.via is Action.RESTART:
        return None
    return _hold_changed(turn, run) or _hold_expired(turn) or _blocked(turn, run)


def expiry(job: ResolvedJob, state: JobState, now: datetime) -> e.Cancelled | None:
    if not state.finished and (reason := job.lapse(state.opened_at, now)):
        return e.Cancelled(reason=reason)
    return None


def _success_unseen(turn: Turn) -> e.Event | None:
    """Success outranks all that the scheduler could say, so it need not be asked."""
    if turn.state.attempt.claim and (ending := success(evidence := gather(turn))):
        return conclude(turn, ending, evidence)
    return None


def _adoption(turn: Turn) -> e.Event | None:
    token = turn.state.attempt.token
    if token and (run := turn.sight.bearer(token)):
        return e.Submitted(token=token, handle=run.handle, adopted=True)
    return None


def _is_over(turn: Turn, run: Run) -> bool:
    """While a run is ending, its supervisor may still be deciding and its tasks saving."""
    if turn.is_witness or run.phase is Phase.ENDED:
        return True
    if run.phase is Phase.ENDING:
        return False
    return run.restarts > turn.state.attempt.restarts or is_deserted(turn)


def _requeue_awaited(turn: Turn) -> e.Event | None:
    evidence = gather(turn)
    if evidence.restarted:
        return e.Requeued()
    if (decided := turn.state.attempts[-2].end) and turn.in_flight(decided):
        turn.unsettled = True
        return None
    return _unfulfilled(turn, evidence, "the scheduler was not seen to requeue it")


def _unfulfilled(turn: Turn, evidence: Evidence, reason: str) -> e.Event:
    """A restart or requeue has not come about. A cancel that prevented it must stand."""
    ending, before = classify(evidence), turn.state.attempts[-2].end
    if ending.cause is Cause.CANCELLED and before and before.ending.cause is not Cause.CANCELLED:
        return conclude(turn, ending, evidence)
    return e.Widened(reason=reason)


def _over(turn: Turn) -> e.Event | None:
    attempt, evidence = turn.state.attempt, gather(turn)
    ending = classify(evidence)
    if patience := _patience(turn, ending):
        waited = turn.now() - (attempt.missing_since or turn.now())
        if waited < patience:
            turn.unsettled = True
            return None if attempt.missing_since or turn.is_witness else e.Missing()
    if attempt.via is Action.RESTART and not attempt.claim:
        return _unfulfilled(turn, evidence, "the allocation is gone")
    return conclude(turn, ending, evidence)


def _patience(turn: Turn, ending: Ending) -> timedelta:
    attempt, accounts = turn.state.attempt, turn.sight.accounts
    if not ending.inferred:
        return timedelta()
    past = turn.sight.past_run(attempt.handle, attempt.token, attempt.restarts)
    if accounts is Accounts.NOT_KEPT or (past and past.phase is Phase.ENDED):
        return timedelta() if ending.cause is Cause.CANCELLED else LATE_REPORTS
    # With the job out of sight as well, accounts that fail or show it alive mean blindness.
    blind = turn.run is None and (accounts is Accounts.FAILED or past is not None)
    return BROKEN_ACCOUNTS if blind else LATE_ACCOUNTS


def _hold_changed(turn: Turn, run: Run) -> e.Event | None:
    hold, known = turn.state.hold, turn.state.held_in_queue
    holder = run.holder if run.phase is Phase.PENDING else None
    if run.phase is Phase.ENDING:
        return None
    if holder is Actor.ADMINISTRATOR and not (hold and hold.actor is holder):
        return _notice(turn, Cause.HELD, "an administrator held the job", holder)
    if holder and not known and not hold:
        return _notice(turn, Cause.HELD, "someone held the job outside dunscaith", holder)
    if known and not holder and hold:
        return _notice(turn, Cause.RELEASED, "someone released the job outside dunscaith", None)
    if known != bool(holder):
        return e.HoldSet(token=run.token, held=not known)
    return None


def _notice(turn: Turn, cause: Cause, detail: str, actor: Actor | None) -> e.Event:
    policy = turn.job.policy
    position = policy.position(cause)
    if position is not None and policy.rules[position].action is Action.ESCALATE:
        return conclude(turn, Ending(cause=cause, detail=detail, actor=actor), Evidence())
    return e.Noticed(cause=cause, detail=detail, actor=actor)


def _hold_expired(turn: Turn) -> e.Event | None:
    hold = turn.state.hold
    limit = turn.job.rules[hold.rule].hold_for if hold and hold.rule is not None else None
    if hold and limit and turn.now() - hold.since >= limit:
        return e.Escalated(reason=f"nobody released the hold within {format_duration(limit)}")
    return None


def _blocked(turn: Turn, run: Run) -> e.Event | None:
    first = len(turn.state.since_opening) == 1 and run.phase is Phase.PENDING
    if first and not (turn.job.queue or turn.state.hold):
        waited = turn.now() - (turn.state.attempt.submitted_at or turn.now())
        if run.passed_over or waited > FIRST_TRY:
            detail = f"it cannot start now, and queue is false: {run.reason}"
            return conclude(turn, Ending(cause=Cause.NO_CAPACITY, detail=detail), Evidence())
    if run.blocked and not turn.state.hold:
        return no_capacity(turn, run.reason)
    return e.Found() if turn.state.attempt.no_capacity else None


def no_capacity(turn: Turn, detail: str) -> e.Event | None:
    """With a rule this ends the attempt. Without one the job keeps waiting, and says why."""
    if turn.job.policy.position(Cause.NO_CAPACITY) is not None:
        return conclude(turn, Ending(cause=Cause.NO_CAPACITY, detail=detail), Evidence())
    if turn.state.attempt.no_capacity != detail:
        return e.Noticed(cause=Cause.NO_CAPACITY, detail=detail)
    return None
