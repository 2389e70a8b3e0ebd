"""Opens a member's job once for each turn, and cancels the members that will get no slot."""

from contextlib import suppress
from datetime import UTC, datetime

from ulid import ULID

from dunscaith.actions.abandon import abandon
from dunscaith.engine.observing.dependencies import slot_verdict
from dunscaith.errors import RecordError
from dunscaith.query.sweep import recorded_members
from dunscaith.records.events import Cancelled, Turn
from dunscaith.records.job import Membership
from dunscaith.records.keys import member_key
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.secrets import keep_own, kept_secrets, own_secrets, secret_files
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State
from dunscaith.submitting.create import open_job, reopen

SWEEP_CANCELLED = "its sweep was cancelled"


def open_turn(sweep: Sweep, turn: Turn) -> Record:
    """Open or reopen a member for this turn, unless another process has. Return its record."""
    record = sweep.member(turn.member) or _open(sweep, turn.member)
    if len(record.state.attempts) == turn.attempts:
        keep_own(record, turn.attempts + 1, {})
        secrets = kept_secrets(sweep.record) | own_secrets(record)
        reopen(sweep.root, record, secrets, only_after=turn.attempts)
    return record


def reopen_waiting(sweep: Sweep, slots: Slots) -> None:
    """Reopen each resubmitted member before it has a slot, so that its own record is pending."""
    for turn in sweep.waiting_turns(slots):
        with suppress(RecordError):  # reported when the member gets its slot
            if turn.attempts:
                open_turn(sweep, turn)


def complete_resubmit(sweep: Sweep, slots: Slots) -> None:
    """Finish a resubmit that was interrupted.

    Members are reopened in order, so the last one shows whether any is left.
    """
    last = next((turn for turn in reversed(sweep.waiting_turns(slots)) if turn.attempts), None)
    with suppress(RecordError):
        member = last and sweep.member(last.member)
        if last and member and len(member.state.attempts) == last.attempts:
            reopen_waiting(sweep, slots)


def cancel_dropped(sweep: Sweep) -> None:
    """Cancel the resubmitted members that will get no slot, and that no pass has yet seen."""
    resubmitted = {sweep.member_id(turn.member) for turn in sweep.record.state.turns}
    active = (each for each in sweep.root.markers() if each in resubmitted)
    for member in read_jobs(sweep.root, active)[0]:
        while member.is_waiting and isinstance(event := slot_verdict(sweep, member), Cancelled):
            member.append(event)


def abandon_members(sweep: Sweep) -> list[Record]:
    """Remove the secrets of a cancelled sweep's failed members, and cancel the escalated ones.

    Return the members that were cancelled, which need a pass.
    """
    cancelled, slots = [], sweep.refresh()
    for each in recorded_members(sweep, slots) if sweep.record.state.finished else ():
        if each.state in (State.FAILED, State.ESCALATED) and (member := sweep.member(each.number)):
            while member.state.outcome is State.ESCALATED:
                if member.append(Cancelled(reason=SWEEP_CANCELLED)):
                    cancelled.append(member)
            abandon(member)
    return cancelled


def fence_slots(sweep: Sweep) -> list[Record]:
    """Return the members that hold a slot, and keep earlier passes from adding to them.

    The slots are written again unchanged, so a pass that read the sweep before now loses its race
    and reads it again.
    """
    while not sweep.replace(slots := sweep.refresh()):
        pass
    return [open_turn(sweep, turn) for turn in slots.taken]


def is_current(record: Record, turn: Turn) -> bool:
    """Tell whether a member is still in this turn, and has not been reopened for a later one."""
    return record.state.first_attempt == turn.attempts + 1


def _open(sweep: Sweep, index: int) -> Record:
    """Create a member's job from its blueprint. If another process has, return that job."""
    params, job, private, _ = sweep.blueprint(index)
    revision = sweep.record.next_job.revision
    own = {
        "id": str(ULID()),
        "created": datetime.now(UTC),
        "key": member_key(sweep.id, index),
        "member": Membership(
            sweep=sweep.id,
            index=index,
            params=dict(params),
            revision=revision,
            packed=sweep.terms.packed,
        ),
    }
    job = job.model_copy(update=own)
    paths = sweep.root.paths.job(job.id)
    files = {paths.private / name: values for name, values in private.items()}
    return open_job(
        sweep.root, job, files | secret_files(job, paths, 1, kept_secrets(sweep.record))
    )
