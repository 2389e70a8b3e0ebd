"""Opens the job of a sweep's member, once for each turn."""

from datetime import UTC, datetime

from ulid import ULID

from dunscaith.records.events import Turn
from dunscaith.records.job import Membership
from dunscaith.records.keys import member_key
from dunscaith.records.record import Record
from dunscaith.records.secrets import kept_secrets, secret_files
from dunscaith.records.sweep import Sweep
from dunscaith.submitting.create import open_job, reopen


def take_turn(sweep: Sweep, turn: Turn) -> Record:
    """The member's record, in which this turn's opening has been made, by whomever."""
    record = sweep.member(turn.member) or _open(sweep, turn.member)
    if len(record.state.attempts) == turn.attempts:
        reopen(sweep.root, record, kept_secrets(sweep.record), only_after=turn.attempts)
    return record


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
