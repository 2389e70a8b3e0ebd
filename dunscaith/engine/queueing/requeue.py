"""Requeue a job, and let the scheduler do so where `policy.custody` finds no other custodian."""

from datetime import timedelta

from dunscaith.adapter import Handle
from dunscaith.engine.backoff import tries
from dunscaith.engine.context import Context
from dunscaith.engine.observing.bad_nodes import find_bad_nodes
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.engine.queueing.exclusion import amend, choose_exclusion, follow_the_list
from dunscaith.engine.submit_limit import current_limit
from dunscaith.errors import SchedulerError
from dunscaith.policy.custody import FORBIDDEN, Custodian, Site, can_rely_on_follow_up, custodian
from dunscaith.records.events import Requeued, Widened
from dunscaith.records.site import Finding, Topic, remember

# Short, because a site's refusal to allow a requeue looks like a transient error.
ALLOW_TIMEOUT = timedelta(seconds=1)


def requeue(context: Context) -> None:
    """Requeue the current attempt's job and record that, or else widen the action to a resubmit.

    A second requeue would end the new run, so only the process that recorded the decision calls
    this.
    """
    context.view_is_current = False
    try:
        _requeue_once(context)
    except SchedulerError as error:
        if Site(limit=context.known_limit).never_submits:
            raise  # no new job can be had, and the scheduler may yet requeue this one itself
        context.record.commit(Widened(reason=str(error)))
        return
    context.record.commit(Requeued())
    if context.known_limit or context.job.is_batch or not context.job.submit_from_compute:
        _amend(context)
    follow_the_list(context)


def prepare_requeue(context: Context) -> bool:
    """Make the job requeueable if no follow-up job can be relied on.

    A supervisor calls this at its start, since a job that has begun to end cannot be changed.
    Return False if the scheduler is out of reach, so that the caller should try again.
    """
    job, host = context.job, context.host
    is_needed = job.rules or job.same_job or host.root.dependents(job.id)
    if not is_needed or (limit := current_limit(context)) is FORBIDDEN:
        return True
    site, has_answer = Site(limit=limit), job.id in host.submit_limits
    if has_answer:
        trouble = limit.reason if limit and site.never_submits else ""
        remember(host.root, job.cluster, Finding(topic=Topic.SUBMIT, trouble=trouble))
    is_blocked = any(run.blocked for run in context.view.runs)
    refusal = None
    if not can_rely_on_follow_up(site, is_queued=context.state.is_followed, is_blocked=is_blocked):
        refusal = fall_back_on_requeue(context)
    if has_answer and not refusal:
        return True
    # If the queue can be read, the failure was the site's answer, and asking again is in vain.
    return ask_scheduler(host, [context.record])[job.id].error is None


def fall_back_on_requeue(context: Context) -> str | None:
    """Make a job that has no follow-up job requeueable, if its rules need that.

    Return the scheduler's refusal, if there is one.
    """
    owed = context.job.duties(is_finished=context.state.finished)
    if custodian(owed, Site(allows_follow_up=False)) is not Custodian.REQUEUE or context.is_watched:
        return None
    return allow_requeue(context, context.state.attempt.handle)


def allow_requeue(context: Context, handle: Handle | None) -> str | None:
    """Make one of the scheduler's jobs requeueable. Return the refusal, if there is one."""
    scheduler, refusal = context.scheduler, None
    if handle is None or not scheduler.has_site_rules:
        return "nothing can take its place"
    for _ in tries(context.host, ALLOW_TIMEOUT):
        try:
            scheduler.allow_requeue(handle)
        except SchedulerError as error:
            refusal = str(error)
        else:
            return None
    return refusal


def _requeue_once(context: Context) -> None:
    """Call for the requeue. If the call fails, look in the queue whether it has worked anyway.

    Under a submit limit no new job can be had, so call again once the queue shows no effect.
    """
    attempt, record, failure = context.state.attempt, context.record, None
    may_call = True
    for _ in tries(context.host):
        try:
            if may_call:
                return _call_requeue(context)
        except SchedulerError as error:
            failure = error
        view = ask_scheduler(context.host, [record])[record.id]
        run = view.run(attempt.handle, attempt.token)
        if run is not None and run.restarts >= attempt.restarts:
            return None
        may_call = run is not None and {*run.signs} <= {*(context.run or run).signs}
        if record.id not in context.host.submit_limits:  # only a supervisor has asked at its start
            current_limit(context)
        if not (context.known_limit and (may_call or view.error)):
            break
    raise failure or SchedulerError("the job was not requeued")


def _call_requeue(context: Context) -> None:
    handle, scheduler = context.state.attempt.handle, context.scheduler
    if handle is None:
        return
    if not context.job.requeueable:
        scheduler.allow_requeue(handle)
    scheduler.requeue(handle)


def _amend(context: Context) -> None:
    """Update a requeued job with the memory and excluded nodes that a new job would have had."""
    job, bad = context.job, find_bad_nodes(context)
    if bad.broken or bad.suspect or context.state.attempt.memory not in (None, job.memory):
        amend(context, choose_exclusion(context, bad, job.nodes + job.resilience.spare_nodes)[0])
