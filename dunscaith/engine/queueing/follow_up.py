"""Keep a follow-up job in the queue wherever `policy.custody` wants one.

A job that has been queued gets one that starts when its own Slurm job ends. A sweep, or a job that
waits for others, gets one that starts when any of the jobs that it waits for ends. Normally those
jobs' supervisors start what comes next, and the follow-up job is there in case they die first.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from enum import Enum, auto

from dunscaith.adapter import Handle, Phase, Rebuff
from dunscaith.engine.context import Context
from dunscaith.engine.observing.dependencies import awaited
from dunscaith.engine.queue_view import is_pending_or_running
from dunscaith.engine.queueing.follow_up_size import submit_smallest
from dunscaith.engine.queueing.requeue import allow_requeue, fall_back_on_requeue
from dunscaith.engine.queueing.submission import LONGEST_RETRY_WAIT, retry_wait
from dunscaith.engine.submit_limit import ask_limit, current_limit, make_room
from dunscaith.errors import SchedulerError
from dunscaith.policy.custody import Custodian, Duty, custodian
from dunscaith.records.events import Intended
from dunscaith.records.state import Submission
from dunscaith.spec.words import Action

# Between a follow-up job that could not finish its work and the next one.
REPEAT_DELAY = timedelta(minutes=5)
# The most jobs that one dependency names.
MOST_AWAITED = 1000
NOT_QUEUED_YET = "the follow-up job is not queued yet"


class Standing(Enum):
    """What has become of the last follow-up job."""

    # It is queued or running, or the site has refused it so lately that no other is tried.
    SETTLED = auto()
    # Another process is submitting it, or its back-off has not run out.
    UNDECIDED = auto()
    # It has run, never reached the queue, or is the caller and will make no further pass.
    GONE = auto()


def follow_own_job(context: Context) -> None:
    """Keep a follow-up job queued behind this job's latest Slurm job, if one is wanted."""
    job, state = context.job, context.state
    owed = job.duties(is_finished=state.finished, needs_retry=_leaves_work_undone(context))
    if custodian(owed, job.site()) is not Custodian.FOLLOW_UP or not (after := state.last_handle):
        return
    last = next((each for each in state.follow_ups[-1:] if each.intent.after == after), None)
    standing = _standing(context, last) if last else Standing.GONE
    if standing is Standing.UNDECIDED:
        context.retry(NOT_QUEUED_YET)
    if standing is not Standing.GONE or context.is_watched or context.host.root.pause_file():
        return
    if current_limit(context) or (last and _is_still_limited(context, last)):
        _do_without(context)
        return
    token = next(each.token for each in reversed(state.attempts) if each.handle)
    has_ended = context.view_is_current and not is_pending_or_running(
        context.view.run(after, token)
    )
    is_repeat = bool(last and last.handle and has_ended)
    sent = _submit(context, Intended(token="", after=after), is_repeat)
    if sent.is_refused or _is_still_limited(context, sent):
        _do_without(context)
    elif sent.rebuff:
        context.retry(NOT_QUEUED_YET)


def follow_dependencies(context: Context) -> None:
    """Keep a follow-up job queued behind the jobs that this one comes after.

    Some of them may be waiting outside the queue too, and then have follow-up jobs of their own.
    """
    others = [other.state for _, other in awaited(context.record)]
    queued = [each.last_handle for each in others if not each.finished and each.last_handle]
    last = _last_waiting(context)
    was_awaited = {*(last.intent.awaits or ())} if last else set()
    if last and _is_caller(context, last) and was_awaited and was_awaited <= {*queued}:
        context.retry("a job that it waits for has ended, and the cause is not recorded yet")
    if not (others and context.record.is_waiting):  # and no other process may come to start it
        context.retry("its wait has ended during this pass")
    is_stale = last is not None and bool(queued) and was_awaited != {*queued}
    follow_jobs(context, queued, is_stale)


def follow_jobs(context: Context, handles: Collection[Handle], is_stale: bool) -> None:
    """Keep a follow-up job queued that starts when any of these jobs ends.

    With no jobs, one is wanted only for a retry, and it waits for nothing. `is_stale` says that the
    one in the queue may be waiting for other jobs than these.
    """
    job, root = context.job, context.host.root
    is_wanted = bool(handles or context.needs_retry) and not context.is_watched
    # A follow-up job may find no room for a stalled job, so every job that ends tries it too.
    root.set_stalled(job.id, is_wanted and not handles)
    if not is_wanted or root.pause_file():
        return
    handles = tuple(handles)[:MOST_AWAITED]
    is_allowed = custodian(Duty.START, job.site()) is Custodian.FOLLOW_UP
    if not (is_allowed and _queue_behind(context, handles, is_stale)):
        _requeue_one_of(context, handles)


def stop_following_jobs(context: Context) -> None:
    """Cancel what `follow_jobs` has queued, once nothing waits outside the queue any more."""
    context.host.root.set_stalled(context.job.id, False)
    for follow_up in context.state.waiting_follow_ups:
        if (handle := _pending_handle(context, follow_up)) and handle not in context.cancelled:
            context.cancel(handle)


def _queue_behind(context: Context, handles: tuple[Handle, ...], is_stale: bool) -> bool:
    """Submit a follow-up job, or change what it waits for. Return False if the site takes none."""
    last = _last_waiting(context)
    is_caller = last is not None and _is_caller(context, last)
    pending = last and _pending_handle(context, last)
    is_outdated = is_stale and (handles or pending) and last and last.handle and not is_caller
    standing = _standing(context, last) if last and not is_outdated else Standing.GONE
    if standing is Standing.UNDECIDED:
        context.retry(NOT_QUEUED_YET)
    if last and standing is not Standing.GONE:
        return not last.is_refused
    # Only a sweep has so many jobs to wait for that a new follow-up for each would be a burden.
    if pending and context.job.sweep:
        with suppress(SchedulerError):  # it may have started meanwhile
            context.scheduler.await_any(pending, handles)
            return True
    may_end = is_caller or context.caller.leaving
    if (limit := current_limit(context)) and not (may_end and make_room(context, limit)):
        return False
    if last and _is_still_limited(context, last):
        return False
    sent = _submit(context, Intended(token="", awaits=handles), is_caller and context.needs_retry)
    if sent.handle and pending:
        context.cancel(pending)
    if is_caller and sent.rebuff and not sent.is_refused:
        context.retry(NOT_QUEUED_YET)
    return not (sent.is_refused or _is_still_limited(context, sent))


def _submit(context: Context, intent: Intended, is_repeat: bool) -> Submission:
    """Submit a follow-up job. Delay a repeat, so that they do not run in a tight loop."""
    delay = int(REPEAT_DELAY.total_seconds()) if is_repeat else 0
    return submit_smallest(context, intent.model_copy(update={"delay_seconds": delay}))


def _standing(context: Context, follow_up: Submission) -> Standing:
    if follow_up.token in context.submitted:
        return Standing.SETTLED
    run, rebuff = context.view.with_token(follow_up.token), follow_up.rebuff
    if _is_caller(context, follow_up):
        serves = context.needs_retry and not context.caller.leaving
    elif run or follow_up.handle:
        serves = is_pending_or_running(run)
    elif rebuff and follow_up.is_refused:
        # A single refusal may have been a transient error.
        sent = [each for each in context.state.submissions.values() if each.intent.follow_up]
        is_lasting = context.job.same_job or (len(sent) > 1 and sent[-2].rebuff is not None)
        serves = is_lasting and context.now() - rebuff.at < LONGEST_RETRY_WAIT
    else:
        return Standing.UNDECIDED if _is_worth_waiting_for(context, follow_up) else Standing.GONE
    return Standing.SETTLED if serves else Standing.GONE


def _is_worth_waiting_for(context: Context, follow_up: Submission) -> bool:
    """Tell whether to wait before replacing a follow-up job that is not known to be queued."""
    if rebuff := follow_up.rebuff:
        is_early = context.now() - rebuff.at < retry_wait(follow_up)
    else:
        is_early = context.in_flight(follow_up.intent)
    # A second follow-up job does no harm, so a leaving caller waits only for another's call.
    is_in_other_hands = rebuff is None and follow_up.intent.by != context.record.author
    return is_early and (is_in_other_hands or not context.caller.leaving)


def _is_still_limited(context: Context, follow_up: Submission) -> bool:
    """Tell whether a submit limit kept this follow-up job out of the queue, and still holds.

    To sbatch, a limit on the number of jobs looks like a busy controller, but it can last for days.
    """
    was_busy = follow_up.rebuff is not None and follow_up.rebuff.rebuff is Rebuff.BUSY
    return was_busy and ask_limit(context) is not None


def _do_without(context: Context) -> None:
    """Make the job requeueable, since it cannot have a new follow-up job.

    If that is refused, or the job is already ending, a caller that is itself a follow-up job asks
    for another pass.
    """
    run, refusal = context.run, fall_back_on_requeue(context)
    is_follow_up = run is not None and context.caller.own not in (None, run.handle)
    if run and is_follow_up and (refusal or run.phase is Phase.ENDING):
        context.retry("no other process would see the job end")


def _requeue_one_of(context: Context, handles: tuple[Handle, ...]) -> None:
    """Make an awaited job requeueable, since no follow-up job can wait for it.

    If that job loses its node, its next supervisor starts what waits, whether or not a rule lets it
    run its own command again. One job is enough, because a pass over it reaches the others.
    """
    site = replace(context.job.site(context.known_limit), allows_follow_up=False)
    if handles and custodian(Duty.START, site) is Custodian.REQUEUE:
        allow_requeue(context, handles[0])


def _leaves_work_undone(context: Context) -> bool:
    """Tell whether the caller is exiting with a retry open, or with its own attempt not ended."""
    attempt = context.state.attempt
    is_requeued = attempt.via is Action.REQUEUE and attempt.claim is None
    is_abandoned = attempt.handle == context.caller.own and not is_requeued
    return context.caller.leaving and (context.needs_retry or is_abandoned)


def _last_waiting(context: Context) -> Submission | None:
    return next(reversed(context.state.waiting_follow_ups), None)


def _is_caller(context: Context, follow_up: Submission) -> bool:
    """Tell whether this pass is being made by that very follow-up job."""
    run = context.view.with_token(follow_up.token)
    return run is not None and run.handle == context.caller.own


def _pending_handle(context: Context, follow_up: Submission) -> Handle | None:
    """Return a follow-up job's handle if it is still waiting to start."""
    if follow_up.token in context.submitted:
        return follow_up.handle
    run = context.view.with_token(follow_up.token)
    return run.handle if run and run.phase is Phase.PENDING else None
