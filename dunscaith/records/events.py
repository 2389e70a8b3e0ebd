"""The events of a job's record. docs/reference/record.md describes them for operators."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import cache
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import AwareDatetime, Field, TypeAdapter

from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Actor, Ending
from dunscaith.policy.fact import Since, Stored
from dunscaith.policy.packing import Pack
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.words import Cause, State


class Handle(Stored):
    """The scheduler's id for a job. `cluster` is None for the cluster it was submitted to."""

    id: str
    cluster: str | None = None


class Author(Stored):
    role: str = ""
    host: str = ""
    pid: int = 0


class Rebuff(StrEnum):
    """How a submission failed."""

    REFUSED = "refused"
    BUSY = "busy"  # certainly not submitted, and worth trying again
    UNCLEAR = "unclear"  # perhaps submitted


class Stamped(Stored):
    """The base of all events. The record fills these fields in when it writes an event."""

    kind: str
    at: AwareDatetime = datetime.fromtimestamp(0, UTC)
    by: Author = Field(default_factory=Author)
    nonce: str = ""


class Opened(Stamped):
    kind: Literal["opened"] = "opened"


class Voided(Stamped):
    """Takes the number of an opening event whose writer gave up or died."""

    kind: Literal["voided"] = "voided"


class Intended(Stamped):
    """The writer is about to submit. A retry of the same submission keeps the token."""

    kind: Literal["intended"] = "intended"
    token: str
    follow_up: bool = False
    # The scheduler's job that must have ended before this one starts.
    after: Handle | None = None
    delay_seconds: int = 0
    held: bool = False
    exclude: tuple[str, ...] = ()
    spare_nodes: int = 0
    # Set for the follow-up job of a job that waits outside the queue. The follow-up job starts when
    # any of these has ended.
    awaits: Annotated[tuple[Handle, ...] | None, Since(2)] = None
    # Set in a sweep's record, for an allocation in which its members run.
    pack: Annotated[Pack | None, Since(3)] = None


class Submitted(Stamped):
    kind: Literal["submitted"] = "submitted"
    token: str
    handle: Handle
    adopted: bool = False


class NotSubmitted(Stamped):
    kind: Literal["not-submitted"] = "not-submitted"
    token: str
    rebuff: Rebuff
    message: str


class Claimed(Stamped):
    """A supervisor took the attempt. Only this run's evidence can end the attempt."""

    kind: Literal["claimed"] = "claimed"
    attempt: int
    token: str
    handle: Handle
    restarts: int
    supervisor_node: str
    nodes: tuple[str, ...]
    deadline: AwareDatetime | None = None
    # The highest format that the supervisor knows. An older release can safely ignore this key.
    format: Annotated[int, Since(1)] = 1
    # In a pack, where `deadline` is the member's own, the time limit of the pack.
    pack_deadline: Annotated[AwareDatetime | None, Since(3)] = None
    # In a pack, the member has less memory than a job of its own would have had.
    shares_memory: Annotated[bool, Since(3)] = False

    def deadline_at(self, end: datetime | None) -> datetime | None:
        """Return the attempt's time limit, if that of its job has moved to `end`.

        A member gains what its pack has gained, as by being suspended.
        """
        if not (end and self.deadline and self.pack_deadline):
            return end
        return min(end, self.deadline + max(end - self.pack_deadline, timedelta()))


class TurnedAway(Stamped):
    """A run was refused its claim, and never started the command."""

    kind: Literal["turned-away"] = "turned-away"
    token: str
    handle: Handle
    restarts: int
    reason: str


class Prepared(Stamped):
    """prepareJob has succeeded, and is never run again."""

    FORMAT = 2

    kind: Literal["prepared"] = "prepared"


class Missing(Stamped):
    """The run is over and nothing says why yet. This starts the bounded wait for evidence."""

    kind: Literal["missing"] = "missing"


class Found(Stamped):
    """The run is in the queue after all, or is no longer kept from starting."""

    kind: Literal["found"] = "found"


class Ended(Stamped):
    """An attempt's cause and what follows from it, which are never recorded apart."""

    kind: Literal["ended"] = "ended"
    attempt: int
    ending: Ending
    decision: Decision
    ended_at: AwareDatetime | None = None
    tasks_dead: bool = False
    # The scheduler's job was still running, so the next attempt has to wait for it.
    run_alive: bool = False


class Requeued(Stamped):
    """The scheduler has carried out the requeue that the last ending decided on."""

    kind: Literal["requeued"] = "requeued"


class Widened(Stamped):
    """A restart or requeue did not come about, and becomes a resubmit on the same budget."""

    kind: Literal["widened"] = "widened"
    reason: str


class Noticed(Stamped):
    """A cause that ended no attempt, such as a hold or a lack of capacity."""

    kind: Literal["noticed"] = "noticed"
    cause: Cause
    detail: str
    actor: Actor | None = None


class Idled(Stamped):
    """Some of an attempt's GPUs have long been idle. It is recorded only in order to notify."""

    FORMAT = 3

    kind: Literal["idled"] = "idled"
    attempt: int
    idle_gpus: int
    gpus: int
    seconds: int


class Escalated(Stamped):
    kind: Literal["escalated"] = "escalated"
    reason: str


class Cancelled(Stamped):
    kind: Literal["cancelled"] = "cancelled"
    reason: str = "cancelled by its owner"


class HoldAsked(Stamped):
    kind: Literal["hold-asked"] = "hold-asked"


class ReleaseAsked(Stamped):
    kind: Literal["release-asked"] = "release-asked"


class HoldSet(Stamped):
    """The scheduler has carried out a hold or a release."""

    kind: Literal["hold-set"] = "hold-set"
    token: str
    held: bool


class Reopened(Stamped):
    kind: Literal["reopened"] = "reopened"


class Pruned(Stamped):
    """The job is about to be deleted, and can no longer be reopened."""

    kind: Literal["pruned"] = "pruned"


class Notifying(Stamped):
    """The writer is about to send notice of the change of state that event `change` made."""

    kind: Literal["notifying"] = "notifying"
    change: int


class Notified(Stamped):
    kind: Literal["notified"] = "notified"
    change: int
    error: str | None = None


class Uploading(Stamped):
    """The writer is about to upload the outputs, as they are after this attempt."""

    kind: Literal["uploading"] = "uploading"
    attempt: int


class Uploaded(Stamped):
    kind: Literal["uploaded"] = "uploaded"
    attempt: int
    error: str | None = None


class Cleared(Stamped):
    """The job need wait no longer: for the jobs that it comes after, or for a slot in its sweep."""

    FORMAT = 2

    kind: Literal["cleared"] = "cleared"


class Changed(Stamped):
    """An update: every attempt that has not yet been claimed runs as `job`."""

    FORMAT = 2

    kind: Literal["changed"] = "changed"
    job: ResolvedJob
    # A description of the changes, for people.
    summary: str
    reallocates: bool = False
    # The update sets the memory, which replaces the amount that growMemory had reached.
    sets_memory: bool = False
    # The running attempt is to save and stop, so that the next starts at once.
    now: bool = False
    # The states added to `notify`. Earlier changes to these states are not notified.
    newly_notified: tuple[State, ...] = ()


class Turn(NamedTuple):
    """One opening of a sweep's member: the opening that follows its first `attempts` attempts."""

    member: int
    attempts: int


class MembersResubmitted(Stamped):
    FORMAT = 2

    kind: Literal["members-resubmitted"] = "members-resubmitted"
    turns: tuple[Turn, ...]


class MembersAdded(Stamped):
    """The sweep goes on as `job`, whose revision has more members. Each gets its first turn."""

    FORMAT = 3

    kind: Literal["members-added"] = "members-added"
    job: ResolvedJob
    turns: tuple[Turn, ...]


class SweepEnded(Stamped):
    FORMAT = 2

    kind: Literal["sweep-ended"] = "sweep-ended"
    state: State
    # The cause of the first member that did not succeed.
    cause: Cause | None = None
    reason: str


class PackStarted(Stamped):
    """A run of one of a sweep's packs has begun, with its batch script on this node."""

    FORMAT = 3

    kind: Literal["pack-started"] = "pack-started"
    token: str
    handle: Handle
    restarts: int
    node: str


class PackClosed(Stamped):
    """No more members start in a pack, even if it is requeued. Those that run there go on."""

    FORMAT = 3

    kind: Literal["pack-closed"] = "pack-closed"
    token: str
    handle: Handle
    reason: str
    # Set if it has failed, or was ended by the scheduler.
    ending: Ending | None = None
    # When it ended, if it had started.
    ended_at: AwareDatetime | None = None


class FormatRaised(Stamped):
    """From here on the job needs a release that knows this format."""

    kind: Literal["format-raised"] = "format-raised"
    format: int


Event = (
    Opened
    | Voided
    | Intended
    | Submitted
    | NotSubmitted
    | Claimed
    | TurnedAway
    | Prepared
    | Missing
    | Found
    | Ended
    | Requeued
    | Widened
    | Noticed
    | Idled
    | Escalated
    | Cancelled
    | HoldAsked
    | ReleaseAsked
    | HoldSet
    | Reopened
    | Pruned
    | Notifying
    | Notified
    | Uploading
    | Uploaded
    | Cleared
    | Changed
    | MembersResubmitted
    | MembersAdded
    | SweepEnded
    | PackStarted
    | PackClosed
    | FormatRaised
)
_BY_START: dict[bytes, type[Event]] = {
    f'{{"kind":"{kind.model_fields["kind"].default}"'.encode(): kind for kind in get_args(Event)
}


@cache
def _reader() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def parse_event(data: bytes) -> Event:
    # Building the reader for all kinds takes a tenth of a short command's time, so try without it.
    if kind := _BY_START.get(data.partition(b",")[0]):
        return kind.model_validate_json(data)
    return _reader().validate_json(data)
