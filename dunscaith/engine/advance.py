"""One job in a pass: record what has happened, then do what the record calls for."""

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.engine.observing.observe import observe
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.engine.queueing import same_job
from dunscaith.engine.queueing.cleanup import cancel_leftovers
from dunscaith.engine.queueing.follow_up import queue_follow_up
from dunscaith.engine.queueing.submission import submit_attempt
from dunscaith.engine.queueing.waiting_follow_up import follow_others
from dunscaith.engine.retry import tries
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor
from dunscaith.records import events as e
from dunscaith.records.record import OutrunError
from dunscaith.records.secrets import remove_spent

# Seconds after which the look at the queue that a decision rests on is taken again.
LONGEST_DECISION = 0.5


def advance(context: Context) -> None:
    """Raises OutrunError when another process has recorded something first."""
    while event := _decide(context):
        context.unsettled = False
        commit(context, event)
    if context.job.sweep:  # the rest is for `groups.sweep`, which knows its members
        if context.view.error:
            raise context.view.error
        return
    if context.view.error:
        _remove_secrets(context)
        raise context.view.error
    context.caught_up = True
    # What is pending goes first, to make room under a limit on submitted jobs. What is running
    # goes last, since this process may be part of it.
    cancel_leftovers(context, (Phase.PENDING,), keep_follow_up=True)
    while submit_attempt(context):
        pass
    _set_hold(context)
    tidy(context)


def _decide(context: Context) -> e.Event | None:
    """Return the next event. Raise OutrunError if the job changed in the queue meanwhile.

    A decision may ask whether this node can submit, which takes seconds if the controller is away.
    """
    began, event = context.host.monotonic(), observe(context)
    is_late = context.has_asked_bar and context.host.monotonic() - began > LONGEST_DECISION
    if is_late and isinstance(event, e.Ended) and (run := context.run):
        view = ask_scheduler(context.host, [context.record])[context.record.id]
        if (now := view.run(run.handle, run.token)) is None or now.phase is not run.phase:
            raise OutrunError
    return event


def commit(context: Context, event: e.Event) -> None:
    """Record an event, and make the requeue that it decides on, which only its writer may."""
    context.record.commit(event)
    if isinstance(event, e.Ended) and context.state.attempt.awaits_requeue:
        _requeue(context)


def tidy(context: Context) -> None:
    """Leave in the queue what the job still needs, and nothing else."""
    owing = owes_delivery(context.job, context.state)
    context.unsettled |= owing and context.state.finished
    if context.job.after and not (context.state.finished or context.state.last_handle):
        follow_others(context)
    elif not context.job.member:  # its sweep's follow-up serves it
        queue_follow_up(context, needed=owing or not context.state.finished)
    needed = owes_delivery(context.job, context.state) or not context.state.finished
    _remove_secrets(context)
    cancel_leftovers(context, (Phase.PENDING, Phase.RUNNING), keep_follow_up=needed)
    if not needed:
        context.host.root.unmark(context.record)


def _remove_secrets(context: Context) -> None:
    remove_spent(context.record, uploading=owes_upload(context.job, context.state))


def _requeue(context: Context) -> None:
    """Requeue the job. Only the writer of the decision does, since it is not safe to repeat."""
    context.fresh = False
    try:
        _call_requeue(context)
    except SchedulerError as error:
        if (bar := context.host.bars.get(context.job.id)) and not bar.is_count:
            raise  # no new job can be had, and the scheduler may yet requeue this one itself
        context.record.commit(e.Widened(reason=str(error)))
        return
    context.record.commit(e.Requeued())
    if context.host.bars.get(context.job.id) or not context.job.submit_from_compute:
        same_job.amend(context)


def _call_requeue(context: Context) -> None:
    """Call for the requeue, and look whether a call that failed has had its effect anyway.

    Where no new job can be had, call again once the queue has shown that it had none.
    """
    attempt, record, failure = context.state.attempt, context.record, None
    may_call = True
    for _ in tries(context.host):
        try:
            if may_call:
                return same_job.requeue(context)
        except SchedulerError as error:
            failure = error
        view = ask_scheduler(context.host, [record])[record.id]
        run = view.run(attempt.handle, attempt.token)
        if run is not None and run.restarts >= attempt.restarts:
            return None
        may_call = run is not None and {*run.signs} <= {*(context.run or run).signs}
        if record.id not in context.host.bars:  # only a supervisor has asked at its start
            same_job.submit_bar(context)
        if not (context.host.bars.get(record.id) and (may_call or view.error)):
            break
    raise failure or SchedulerError("the job was not requeued")


def _set_hold(context: Context) -> None:
    state, run = context.state, context.run
    wanted = state.hold is not None
    if state.finished or not context.fresh or wanted == state.held_in_queue:
        return
    if run is None or run.phase is not Phase.PENDING or run.holder is Actor.ADMINISTRATOR:
        return
    context.fresh = False
    (context.scheduler.hold if wanted else context.scheduler.release)(run.handle)
    context.record.insist(e.HoldSet(token=run.token, held=wanted))
