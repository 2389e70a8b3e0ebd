"""Advance one job in a pass: record what has happened, then do what the record calls for."""

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.engine.observing.faults import list_fault
from dunscaith.engine.observing.observe import observe
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.engine.queueing.cleanup import cancel_leftovers
from dunscaith.engine.queueing.exclusion import follow_the_list, is_pending, warn_pending_jobs
from dunscaith.engine.queueing.follow_up import follow_dependencies, follow_own_job
from dunscaith.engine.queueing.requeue import requeue
from dunscaith.engine.queueing.submission import submit_attempt
from dunscaith.policy.evidence import Actor
from dunscaith.records import events as e
from dunscaith.records.record import OutrunError
from dunscaith.records.result_file import copy_result_file
from dunscaith.records.secrets import remove_spent

# If a decision has taken longer than this many seconds, the queue is read again before it counts.
LONGEST_DECISION = 0.5


def advance(context: Context) -> None:
    """Bring a job's record up to date with the queue, and then the queue with the record.

    Raise OutrunError if another process records an event first.
    """
    while event := _next_event(context):
        context.retry_reasons.clear()
        commit(context, event)
    if context.job.sweep:  # the rest is for `groups.sweep`, which knows its members
        if context.view.error:
            raise context.view.error
        return
    if context.view.error:
        _remove_secrets(context)
        raise context.view.error
    context.caught_up = True
    # Pending leftovers are cancelled first, to make room under a submit limit. Running ones are
    # cancelled last, since this process may be part of one.
    cancel_leftovers(context, (Phase.PENDING,), keep_follow_up=True)
    while submit_attempt(context):
        pass
    if context.view_is_current and is_pending(context):
        follow_the_list(context)
    _hold_or_release(context)
    tidy(context)


def commit(context: Context, event: e.Event) -> None:
    """Record an event. If it decides on a requeue, make that, as only its writer may.

    A node's fault is listed first, so that no submission can come between the two.
    """
    if not isinstance(event, e.Ended):
        context.record.commit(event)
        return
    copy_result_file(context.record, has_succeeded=event.ending.cause is None)
    has_fault = list_fault(context, event.ending)
    context.record.commit(event.model_copy(update={"ending": event.ending.without_symptom()}))
    if has_fault:
        warn_pending_jobs(context)
    if context.state.attempt.awaits_requeue:
        requeue(context)


def tidy(context: Context) -> None:
    """Queue the follow-up job that the job needs, and remove what it does not need any more."""
    job = context.job
    if context.state.finished and owes_delivery(job, context.state):
        context.retry("a notification or an upload is owed")
    if job.after and not (context.state.finished or context.state.last_handle):
        follow_dependencies(context)
    elif _is_active(context) and not job.member:  # a member is served by its sweep's follow-up
        follow_own_job(context)
    is_active = _is_active(context)
    _remove_secrets(context)
    cancel_leftovers(context, (Phase.PENDING, Phase.RUNNING), keep_follow_up=is_active)
    if not is_active:
        context.host.root.unmark(context.record)


def _is_active(context: Context) -> bool:
    return not context.state.finished or owes_delivery(context.job, context.state)


def _next_event(context: Context) -> e.Event | None:
    """Return the next event to record. Raise OutrunError if the job's state in the queue changed.

    Observing may ask for the submit limit, which takes seconds if the controller is away. Somebody
    can cancel the job meanwhile, and a decision from the older view would undo that.
    """
    began, event = context.host.monotonic(), observe(context)
    is_late = context.has_asked_limit and context.host.monotonic() - began > LONGEST_DECISION
    if is_late and isinstance(event, e.Ended) and (run := context.run):
        view = ask_scheduler(context.host, [context.record])[context.record.id]
        if (now := view.run(run.handle, run.token)) is None or now.phase is not run.phase:
            raise OutrunError
    return event


def _remove_secrets(context: Context) -> None:
    remove_spent(context.record, uploading=owes_upload(context.job, context.state))


def _hold_or_release(context: Context) -> None:
    """Hold or release the pending job, if the queue differs from the record."""
    state, run = context.state, context.run
    wanted = state.hold is not None
    if state.finished or not context.view_is_current or wanted == state.held_in_queue:
        return
    if run is None or run.phase is not Phase.PENDING or run.holder is Actor.ADMINISTRATOR:
        return
    context.view_is_current = False
    (context.scheduler.hold if wanted else context.scheduler.release)(run.handle)
    context.record.insist(e.HoldSet(token=run.token, held=wanted))
