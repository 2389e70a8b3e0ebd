"""The one follow-up job of a sweep, or of a job that waits for others.

Whoever sees a job end starts what comes next. This job makes a pass in case they die first.
"""

from collections.abc import Collection
from contextlib import suppress

from dunscaith.adapter import Handle, Phase, Rebuff, Run
from dunscaith.engine.context import Context
from dunscaith.engine.observing.dependencies import awaited
from dunscaith.engine.queueing import same_job
from dunscaith.engine.queueing.follow_up import PAUSE, is_still_barred, send_least, will_do
from dunscaith.errors import SchedulerError
from dunscaith.records.events import Intended
from dunscaith.records.state import Submission

MOST_AWAITED = 1000


def follow_others(context: Context) -> None:
    """For a job that has not been queued yet. One that it waits for may itself be waiting."""
    others = [other.state for _, other in awaited(context.record)]
    here = [each.last_handle for each in others if not each.finished and each.last_handle]
    last = _last(context)
    if last and _is_own(context, last) and here and set(here) >= {*(last.intent.awaits or [None])}:
        context.unsettled = True  # one of these has ended, and nobody has recorded why
    # The last of them may have finished since this pass looked, and nobody else may come.
    context.unsettled |= not (others and context.record.is_waiting)
    is_stale = last is not None and bool(here) and {*(last.intent.awaits or ())} != {*here}
    keep_follow_up(context, here, is_stale)


def keep_follow_up(context: Context, handles: Collection[Handle], is_stale: bool) -> None:
    """Have one queued that starts when any of these jobs ends, or soon if there is none.

    `is_stale` says that one in the queue may be waiting for other jobs than these.
    """
    is_wanted = bool(handles or context.unsettled) and not context.is_watched
    # Even a follow-up may find no room for the job, so whoever leaves the queue tries too.
    context.host.root.set_stalled(context.job.id, is_wanted and not handles)
    if is_wanted and not context.host.root.pause_file():
        awaited_jobs = tuple(handles)[:MOST_AWAITED]
        if not _keep(context, awaited_jobs, is_stale):
            _stand_in(context, awaited_jobs)


def dismiss(context: Context) -> None:
    """Nothing waits outside the queue any more."""
    context.host.root.set_stalled(context.job.id, False)
    for follow_up in context.state.waiting_follow_ups:
        if (handle := _queued(context, follow_up)) and handle not in context.cancelled:
            context.scheduler.cancel(handle)
            context.cancelled.add(handle)


def _keep(context: Context, handles: tuple[Handle, ...], is_stale: bool) -> bool:
    """Queue the follow-up job, or tell it what to wait for. Return False if the site takes none."""
    job, last = context.job, _last(context)
    if not (job.follow_ups and job.submit_from_compute):
        return False
    is_own, queued = last is not None and _is_own(context, last), last and _queued(context, last)
    is_sound = is_own or not (is_stale and (handles or queued) and last and last.handle)
    if last and is_sound and will_do(context, last):
        return not (last.rebuff and last.rebuff.rebuff is Rebuff.REFUSED)
    # Only a sweep has so many jobs to wait for that a new follow-up for each would be a burden.
    if queued and job.sweep:
        with suppress(SchedulerError):  # it may have started meanwhile
            context.scheduler.await_any(queued, handles)
            return True
    if (bar := same_job.submit_bar(context)) and not (
        (is_own or context.caller.leaving) and same_job.give_way(context, bar)
    ):
        return False
    if last and is_still_barred(context, last):
        return False
    delay = int(PAUSE.total_seconds()) if is_own and context.unsettled else 0
    sent = send_least(context, Intended(token="", awaits=handles, delay_seconds=delay))
    if sent.handle and queued:
        context.scheduler.cancel(queued)
        context.cancelled.add(queued)
    if is_own and sent.rebuff and sent.rebuff.rebuff is not Rebuff.REFUSED:
        context.unsettled = True
    is_refused = sent.rebuff is not None and sent.rebuff.rebuff is Rebuff.REFUSED
    return not (is_refused or is_still_barred(context, sent))


def _stand_in(context: Context, handles: tuple[Handle, ...]) -> None:
    """Let the scheduler requeue an awaited job if it loses its node, since no follow-up fits.

    The requeued job runs its command only if a rule says so, and starts what waits in any case.
    One is enough, because whoever sees that one end makes a pass over the others.
    """
    bar = context.host.bars.get(context.job.id)
    if handles and context.job.submit_from_compute and (bar is None or bar.is_count):
        same_job.allow_requeue(context, handles[0])


def _last(context: Context) -> Submission | None:
    return next(reversed(context.state.waiting_follow_ups), None)


def _run(context: Context, follow_up: Submission) -> Run | None:
    return context.view.bearer(follow_up.token)


def _is_own(context: Context, follow_up: Submission) -> bool:
    return (run := _run(context, follow_up)) is not None and run.handle == context.caller.own


def _queued(context: Context, follow_up: Submission) -> Handle | None:
    """If it is still waiting to start."""
    if follow_up.token in context.submitted:
        return follow_up.handle
    run = _run(context, follow_up)
    return run.handle if run and run.phase is Phase.PENDING else None
