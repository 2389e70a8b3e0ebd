"""Opens the job of a sweep's member, once for each turn, and closes those of a cancelled sweep."""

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


def take_turn(sweep: Sweep, turn: Turn) -> Record:
    """The member's record, in which this turn's opening has been made, by whomever."""
    record = sweep.member(turn.member) or _open(sweep, turn.member)
    if len(record.state.attempts) == turn.attempts:
        keep_own(record, turn.attempts + 1, {})
        secrets = kept_secrets(sweep.record) | own_secrets(record)
        reopen(sweep.root, record, secrets, only_after=turn.attempts)
    return record


def reopen_waiting(sweep: Sweep, slots: Slots) -> None:
    """Reopen each resubmitted member before it has a slot, so that its own record is pending."""
    for turn in sweep.waiting_turns(slots):
        with suppress(RecordError):  # which is reported when its turn comes
            if turn.attempts:
                take_turn(sweep, turn)


def complete_resubmit(sweep: Sweep, slots: Slots) -> None:
    """Go on where a resubmit was interrupted. It reopens in order, so the last member tells."""
    last = next((turn for turn in reversed(sweep.waiting_turns(slots)) if turn.attempts), None)
    with suppress(RecordError):
        member = last and sweep.member(last.member)
        if last and member and len(member.state.attempts) == last.attempts:
            reopen_waiting(sweep, slots)


def close_dropped(sweep: Sweep) -> None:
    """Cancel the resubmitted members that will get no slot, and that no pass has yet seen."""
    again = {sweep.member_id(turn.member) for turn in sweep.record.state.turns}
    active = (each for each in sweep.root.markers() if each in again)
    for member in read_jobs(sweep.root, active)[0]:
        while member.is_waiting and isinstance(event := slot_verdict(sweep, member), Cancelled):
            member.append(event)


def abandon_members(sweep: Sweep) -> list[Record]:
    """Remove the secrets of a cancelled sweep's failed members, and cancel the escalated ones.

    Returns those that it cancelled, which need a pass.
    """
    cancelled, slots = [], sweep.refresh()
    for each in recorded_members(sweep, slots) if sweep.record.state.finished else ():
        if each.state in (State.FAILED, State.ESCALATED) and (member := sweep.member(each.number)):
            while member.state.outcome is State.ESCALATED:
                if member.append(Cancelled(reason=SWEEP_CANCELLED)):
                    cancelled.append(member)
            abandon(member)
    return cancelled


def settle_slots(sweep: Sweep) -> list[Record]:
    """The members that hold one. No pass that read the sweep before now can add to them."""
    while not sweep.replace(slots := sweep.refresh()):
        pass
    return [take_turn(sweep, turn) for turn in slots.taken]


def is_current(record: Record, turn: Turn) -> bool:
    """False once the member has been opened for a later turn."""
    return record.state.first_attempt == turn.attempts + 1


def _open(sweep: Sweep, index: int) -> Record:
    params, job, private = sweep.blueprint(index)
    revision = sweep.record.next_job.revision
    own = {
        "id": str(ULID()),
        "created": datetime.now(UTC),
        "key": member_key(sweep.id, index),
        "member": Membership(sweep=sweep.id, index=index, params=dict(params), revision=revision),
    }
    job = job.model_copy(update=own)
    paths = sweep.root.paths.job(job.id)
    files = {paths.private / name: values for name, values in private.items()}
    return open_job(
        sweep.root, job, files | secret_files(job, paths, 1, kept_secrets(sweep.record))
    )
