"""Where the site allows no new job, the scheduler's requeue of the present one stands in for it.

With a watcher none of this is needed, since its next pass submits from a login node.
"""

from contextlib import suppress
from datetime import timedelta

from dunscaith.adapter import Handle, Phase, SubmitLimit
from dunscaith.engine.context import Context
from dunscaith.engine.observing.nodes import judge_nodes
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.engine.queueing.request import build_request, first_request
from dunscaith.engine.retry import tries
from dunscaith.errors import SchedulerError
from dunscaith.policy.nodes import shape
from dunscaith.records.events import Intended
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root
from dunscaith.records.site import Finding, Topic, remember

FORBIDDEN = SubmitLimit("the settings allow no submitting from a compute node")
# For a call whose refusal cannot be told from a failure that passes.
AT_ONCE = timedelta(seconds=1)


def submit_bar(context: Context) -> SubmitLimit | None:
    """What keeps a caller that runs in a job from submitting another."""
    bars, job, run = context.host.bars, context.job, context.run
    if not context.caller.on_compute:
        return None
    if not job.submit_from_compute:
        return FORBIDDEN
    if job.id in bars:
        if (known := bars[job.id]) and not known.is_count:
            return known
        # A job that is ending counts against no limit, and has no time for a question.
        own = next((each for each in context.view.runs if each.handle == context.caller.own), run)
        if own and own.phase is Phase.ENDING:
            return None
    return bars.get(job.id) if context.has_asked_bar else ask_bar(context)


def ask_bar(context: Context) -> SubmitLimit | None:
    """Ask what keeps this host from submitting. Return None too if the scheduler does not say.

    One refusal can be for a trouble that passes, so a lasting bar has to be seen twice.
    """
    job, host, scheduler = context.job, context.host, context.scheduler
    context.has_asked_bar, is_doubted = True, True
    for _ in tries(host):
        with suppress(SchedulerError):
            bar = scheduler.submit_limit(first_request(job, host.root.paths))
            if bar is None or bar.is_count or not is_doubted:
                host.bars[job.id] = bar
                break
            is_doubted = False
    return host.bars.get(job.id)


def give_way(context: Context, bar: SubmitLimit) -> bool:
    """End the caller's own job, which holds the last place. Its process lives a moment longer."""
    own = context.caller.own
    if not bar.is_count or own is None or context.is_watched:
        return False
    if context.host.gave_way_to not in (None, context.job.id):
        return False
    context.host.gave_way_to = context.job.id  # first, since a call that fails may have worked
    context.scheduler.cancel(own)
    bars = context.host.bars  # the place is free for whichever job comes first
    bars |= {job_id: None for job_id, each in bars.items() if each and each.is_count}
    return True


def reason_to_requeue(context: Context) -> str | None:
    """Why the next attempt has to be in the scheduler's present job, if it can be."""
    run = context.run
    if not context.caller.on_compute or run is None or run.holder or context.state.hold:
        return None
    if context.is_watched or context.host.root.pause_file():
        return None
    return bar.reason if (bar := submit_bar(context)) else None


def is_awaited(root: Root, job: ResolvedJob) -> bool:
    """Tell whether this job's end is to start another. A root that is away may hide one."""
    with suppress(OSError):
        return bool(job.member or root.dependents(job.id))
    return True


def prepare(context: Context) -> bool:
    """Allow a requeue where that will be needed. Return False if an outage has prevented it.

    A supervisor does this at its start, since a job that has begun to end cannot be changed.
    """
    job = context.job
    is_needed = job.rules or job.same_job or context.host.root.dependents(job.id)
    if not is_needed or (bar := submit_bar(context)) is FORBIDDEN:
        return True
    lasting = bar is not None and not bar.is_count
    if job.id in context.host.bars:
        trouble = bar.reason if bar and lasting else ""
        remember(context.host.root, job.cluster, Finding(topic=Topic.SUBMIT, trouble=trouble))
    # A follow-up may have turned out unable to start.
    is_blocked = any(run.blocked for run in context.view.runs)
    must_stand_in = lasting or is_blocked or (bar and not context.state.is_followed)
    refusal = stand_in(context) if must_stand_in else None
    if job.id in context.host.bars and not refusal:
        return True
    # If the queue can be read, that was the site's answer, and asking again would be in vain.
    return ask_scheduler(context.host, [context.record])[job.id].error is None


def stand_in(context: Context) -> str | None:
    """Let the scheduler requeue the job, for the causes that end it. Returns why it will not."""
    job = context.job
    if not job.policy.wants_follow_up or context.state.finished or context.is_watched:
        return None
    return allow_requeue(context, context.state.attempt.handle)


def allow_requeue(context: Context, handle: Handle | None) -> str | None:
    """Let the scheduler requeue one of its jobs. Return why it will not."""
    scheduler, refusal = context.scheduler, None
    if handle is None or not scheduler.has_site_rules:
        return "nothing can take its place"
    for _ in tries(context.host, AT_ONCE):
        try:
            scheduler.allow_requeue(handle)
        except SchedulerError as error:
            refusal = str(error)
        else:
            return None
    return refusal


def requeue(context: Context) -> None:
    """Requeue the current attempt's job, even one that was not submitted for that."""
    handle, scheduler = context.state.attempt.handle, context.scheduler
    if handle is None:
        return
    if not context.job.requeueable:
        scheduler.allow_requeue(handle)
    scheduler.requeue(handle)


def amend(context: Context) -> None:
    """Give a job that was requeued in place of a new one what that would have asked for."""
    job, attempt, scheduler = context.job, context.state.attempt, context.scheduler
    bad, paths = judge_nodes(context.record), context.host.root.paths
    differs = bad.broken or bad.suspect or attempt.memory not in (None, job.memory)
    if not (differs and attempt.handle and attempt.token):
        return
    usable = scheduler.usable_nodes(first_request(job, paths))
    exclude, _ = shape(usable, job.nodes + job.resilience.spare_nodes, 0, bad)
    intent = Intended(token=attempt.token, exclude=tuple(exclude))
    scheduler.amend(attempt.handle, build_request(job, context.state, intent, paths))
