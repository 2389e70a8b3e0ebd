"""Applies the owner's actions to one job. No rule fires for them, and no budget is spent."""

from collections.abc import Callable

from dunscaith.actions.abandon import abandon
from dunscaith.actions.change import record_change, revise_job
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.notes import is_cancelled, leave_note
from dunscaith.engine.queue_view import QueueView, ask_scheduler, is_pending_or_running
from dunscaith.engine.reconcile import reconcile
from dunscaith.engine.record_format import append
from dunscaith.errors import BadInputError, DunscaithError, readable
from dunscaith.policy.evidence import Actor, Note
from dunscaith.records import events as e
from dunscaith.records.record import Record
from dunscaith.records.secrets import keep_own
from dunscaith.records.state import JobState
from dunscaith.spec.words import State
from dunscaith.submitting.create import check_reopening, reopen
from dunscaith.submitting.enqueue import queue, refuse_if_paused
from dunscaith.submitting.revise import Change, Reviser

# Returns the event that records an action in this state, or None if none is needed.
EventChooser = Callable[[JobState], e.Event | None]


def cancel(host: Host, record: Record) -> str | None:
    """Cancel a job. The cancel is recorded first, so it holds even if the scheduler is down.

    Return a warning if the record cannot be written, so that only the scheduler has the cancel.
    """

    def choose_event(state: JobState) -> e.Event | None:
        return e.Cancelled() if state.can_be_cancelled(host.root.now()) else None

    # An event that was recorded while the note was being left may have queued a job without the
    # note, so the note is left again until the record stays the same.
    noted_at = None
    while True:
        try:
            _append_chosen(host, record, choose_event)
        except OSError as error:
            if noted_at != record.state.version:
                noted_at = record.state.version
                _cancel_unrecorded(host, record, error)
                continue
            record.suppose(e.Cancelled())
            return f"{readable(error)}; the scheduler keeps the cancel until it can be recorded"
        if record.state.outcome is State.FAILED:
            abandon(record)
        _reconcile_or_raise(host, record)
        return None


def hold(host: Host, record: Record) -> None:
    def choose_event(state: JobState) -> e.Event | None:
        _refuse_if_finished(record)
        # The owner's hold replaces a rule's hold, and so removes its deadline.
        return None if state.hold and state.hold.actor is not Actor.RULE else e.HoldAsked()

    _apply(host, record, choose_event)


def release(host: Host, record: Record) -> None:
    def choose_event(state: JobState) -> e.Event | None:
        _refuse_if_finished(record)
        if state.hold and state.hold.actor is Actor.ADMINISTRATOR:
            raise DunscaithError(f"an administrator holds job {record.id}; ask them to release it")
        return e.ReleaseAsked() if state.hold else None

    _catch_up(host, record)
    _apply(host, record, choose_event)


def update(host: Host, record: Record, change: Change, now: bool = False) -> list[str]:
    """Change an unfinished job from its next attempt, and return the warnings."""
    _catch_up(host, record)
    if record.state.finished:
        raise DunscaithError(f"job {record.id} is {record.state.state}; change it with resubmit")
    warnings = apply_change(host, record, change, now)
    if record.job.member:
        keep_own(record, record.state.first_attempt, change.secrets)
    _reconcile_or_raise(host, record)
    return warnings


def resubmit(host: Host, record: Record, change: Change = Change()) -> list[str]:
    """Reopen a finished job and queue it, unless it waits for other jobs. Return the warnings."""
    if service := record.job.service:
        raise BadInputError(f"job {record.id} is a replica; run `dunscaith scale {service} COUNT`")
    refuse_if_paused(host.root)
    _catch_up(host, record)
    host.scheduler(record).confirm()
    check_reopening(host.root, record, change.secrets)
    warnings = apply_change(host, record, change)
    reopen(host.root, record, change.secrets)
    if not record.job.is_deferred:
        queue(host, record)
    return warnings


def apply_change(host: Host, record: Record, change: Change, now: bool = False) -> list[str]:
    """Check a change and record it, without making a pass. Return the warnings."""
    revision = revise_job(record, reviser := Reviser(host, record, change))
    warnings = reviser.approve()
    record_change(host, record, revision, change.secrets, now)
    return warnings


def _refuse_if_finished(record: Record) -> None:
    if record.state.finished:
        raise DunscaithError(f"job {record.id} is already {record.state.state}")


def _catch_up(host: Host, record: Record) -> None:
    """Make a pass over an unfinished job, so that an action starts from its present state."""
    if not record.refresh().finished:
        reconcile(host, [record], Caller(notify_timeout=0))


def _apply(host: Host, record: Record, choose_event: EventChooser) -> None:
    _append_chosen(host, record, choose_event)
    _reconcile_or_raise(host, record)


def _append_chosen(host: Host, record: Record, choose_event: EventChooser) -> None:
    """Append the chosen event, choosing again whenever another writer comes first."""
    while (event := choose_event(record.refresh())) and not append(host, record, event):
        pass


def _reconcile_or_raise(host: Host, record: Record) -> None:
    [result] = reconcile(host, [record])
    if result.error:
        raise not_yet_applied(result.error)


def not_yet_applied(error: DunscaithError) -> DunscaithError:
    """Add to an error that the action is recorded, though the scheduler has not been told."""
    return type(error)(
        f"{error}\nit is recorded, and the next `dunscaith reconcile` carries it out"
    )


def _cancel_unrecorded(host: Host, record: Record, cause: OSError) -> None:
    """Cancel a job whose record cannot be written.

    Stop its runs, and leave a note with the scheduler that keeps every rule from starting another.
    Raise if no later pass would see the note.
    """
    state, scheduler = record.state, host.scheduler(record)
    if record.job.member and record.job.is_packed:
        raise DunscaithError(
            f"{readable(cause)}\njob {record.id} is not cancelled, since only the record can tell "
            f"its pack; `dunscaith cancel {record.job.member.sweep}` stops the whole sweep"
        )
    view = ask_scheduler(host, [record])[record.id]
    if view.error:
        raise type(view.error)(f"{readable(cause)}\n{view.error}\nthe job is not cancelled")
    leave_note(host, record, view.runs, Note(attempt=state.attempt.number, by_owner=True))
    follow_ups = {each.token for each in state.submissions.values() if each.intent.follow_up}
    for run in view.runs:
        if is_pending_or_running(run) and run.token not in follow_ups:
            scheduler.cancel(run.handle)
    # Read back, since the supervisor may have put a note of its own in its place.
    runs = ask_scheduler(host, [record])[record.id].runs
    noted = [run for run in runs if is_cancelled(QueueView([run]), state)]
    followed = any(run.token in follow_ups for run in noted)
    if not (followed or (noted and scheduler.survey().accounting)):
        raise DunscaithError(
            f"{readable(cause)}\njob {record.id} is stopped, but nothing can keep its cancel, so a "
            "rule may start it again; cancel it again once the record root can be written"
        )
