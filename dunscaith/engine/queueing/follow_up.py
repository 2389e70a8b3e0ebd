"""Keeps a job queued that makes a pass when the attempt's job ends, where cron does not."""

from contextlib import suppress
from datetime import timedelta

from dunscaith.adapter import Phase, Rebuff, Scheduler, Size
from dunscaith.engine.context import Context
from dunscaith.engine.queue_view import is_alive
from dunscaith.engine.queueing import same_job
from dunscaith.engine.queueing.follow_up_size import NO_SIZE, first_taken, larger, least_size
from dunscaith.engine.queueing.submission import LONGEST_RETRY_WAIT, new_token, retry_wait, send
from dunscaith.errors import SchedulerError
from dunscaith.records.events import Intended
from dunscaith.records.site import remember
from dunscaith.records.state import Submission
from dunscaith.spec.words import Action

# Between one follow-up that could not settle the job and the next.
PAUSE = timedelta(minutes=5)
# Of one size that passes the scheduler's test, before a larger one is tried.
MOST_REFUSALS = 3


def queue_follow_up(context: Context, needed: bool) -> None:
    """`needed` says that the job is unfinished or that a delivery is owed."""
    job, root, watched = context.job, context.host.root, context.state.last_handle
    stranded = _is_left_unsettled(context) and bool(job.rules or job.has_deliveries)
    wanted = job.policy.wants_follow_up or job.has_deliveries
    wanted = stranded or (wanted and not context.state.finished)
    if not (needed and wanted and watched and job.follow_ups and job.submit_from_compute):
        return
    last = next(reversed(context.state.follow_ups), None)
    repeat = last is not None and last.intent.after == watched
    if (last and repeat and will_do(context, last)) or context.is_watched or root.pause_file():
        return
    if same_job.submit_bar(context) or (last and repeat and is_still_barred(context, last)):
        _do_without(context)
        return
    over = context.fresh and not is_alive(context.view.run(watched, _token_of_watched(context)))
    fired = last is not None and last.handle is not None
    delay = int(PAUSE.total_seconds()) if repeat and fired and over else 0
    sent = send_least(context, Intended(token="", after=watched, delay_seconds=delay))
    if sent.rebuff and (sent.rebuff.rebuff is Rebuff.REFUSED or is_still_barred(context, sent)):
        _do_without(context)
    elif sent.rebuff:
        context.unsettled = True


def _do_without(context: Context) -> None:
    """Have the scheduler's requeue stand in for a new follow-up job.

    That is too late for a job that has begun to end, so a follow-up job that finds one stays.
    """
    run, refusal = context.run, same_job.stand_in(context)
    if run and context.caller.own not in (None, run.handle):
        context.unsettled |= bool(refusal) or run.phase is Phase.ENDING


def send_least(context: Context, terms: Intended) -> Submission:
    """Submit a follow-up job, asking for more only while the scheduler goes on refusing it.

    Return the last submission.
    """
    root, job, scheduler = context.host.root, context.job, context.scheduler
    finding, refusals = least_size(root, job, scheduler), 0
    while True:
        intent = terms.model_copy(update={"token": new_token(context), "follow_up": True})
        send(context, intent, Size(max(finding.size, Size.SMALL)))
        sent = context.state.submissions[intent.token]
        if sent.handle and finding.size == NO_SIZE:  # its test failed only for a lack of nodes
            finding = finding.model_copy(update={"size": Size.SMALL, "trouble": ""})
        if not (trouble := _why_not(scheduler, sent)):
            break
        if sent.rebuff and finding.size != NO_SIZE and (refusals := refusals + 1) < MOST_REFUSALS:
            finding = first_taken(root, job, scheduler, finding)
            continue
        if not (bigger := larger(finding, trouble)):
            break
        if sent.handle:
            with suppress(SchedulerError):  # a later pass finds it replaced
                scheduler.cancel(sent.handle)
        finding, refusals = bigger, 0
    if sent.handle:
        remember(root, job.cluster, finding)
    return sent


def _why_not(scheduler: Scheduler, follow_up: Submission) -> str | None:
    """Return why a follow-up job cannot start, where a larger one might."""
    rebuff = follow_up.rebuff
    with suppress(SchedulerError):
        if follow_up.handle and (short := scheduler.shortfall(follow_up.handle)):
            return short.reason
    return rebuff.message if rebuff and rebuff.rebuff is Rebuff.REFUSED else None


def is_still_barred(context: Context, follow_up: Submission) -> bool:
    """A limit on the count of jobs answers as a busy scheduler does, and can last for days."""
    busy = follow_up.rebuff is not None and follow_up.rebuff.rebuff is Rebuff.BUSY
    return busy and same_job.ask_bar(context) is not None


def _is_left_unsettled(context: Context) -> bool:
    attempt = context.state.attempt
    requeued = attempt.via is Action.REQUEUE and attempt.claim is None
    abandoned = attempt.handle == context.caller.own and not requeued
    return context.caller.leaving and (context.unsettled or abandoned)


def _token_of_watched(context: Context) -> str | None:
    return next(each.token for each in reversed(context.state.attempts) if each.handle)


def will_do(context: Context, follow_up: Submission) -> bool:
    if follow_up.token in context.submitted:
        return True
    run = context.view.bearer(follow_up.token)
    if run and run.handle == context.caller.own:
        return context.unsettled and not context.caller.leaving
    if run or follow_up.handle:
        return is_alive(run)
    rebuff = follow_up.rebuff
    if rebuff and rebuff.rebuff is Rebuff.REFUSED:
        # One refusal alone may have been for a trouble that passes.
        sent = [each for each in context.state.submissions.values() if each.intent.follow_up]
        is_lasting = context.job.same_job or (len(sent) > 1 and sent[-2].rebuff is not None)
        return is_lasting and context.now() - rebuff.at < LONGEST_RETRY_WAIT
    if rebuff:
        waiting = context.now() - rebuff.at < retry_wait(follow_up)
    else:
        waiting = context.in_flight(follow_up.intent)
    # A second follow-up job does no harm, so whoever leaves waits only for another's call.
    if context.caller.leaving and (rebuff or follow_up.intent.by == context.record.author):
        waiting = False
    context.unsettled |= waiting
    return waiting
