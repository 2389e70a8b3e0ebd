"""A job's state, as folded from its events."""

from collections import Counter
from dataclasses import field
from datetime import datetime, timedelta

from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Actor
from dunscaith.policy.packing import Pack
from dunscaith.records.events import (
    Changed,
    Claimed,
    Ended,
    Handle,
    Idled,
    Intended,
    NotSubmitted,
    PackClosed,
    PackStarted,
    Rebuff,
    Turn,
    Uploaded,
    Uploading,
)
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.words import Action, Cause, State


@frozen
class Submission:
    """All tries to submit under one token. At most one of the resulting jobs can claim it."""

    intent: Intended
    attempt: int
    tries: int = 1
    # Tries that failed with a definite answer. The others may have left a job behind.
    clear_failures: int = 0
    # The latest try's failure; None while that try is in flight.
    rebuff: NotSubmitted | None = None
    handle: Handle | None = None
    # Some tries were held and some were not.
    mixed: bool = False

    @property
    def token(self) -> str:
        return self.intent.token

    @property
    def is_refused(self) -> bool:
        """Whether the scheduler has refused the latest try, as opposed to being busy or silent."""
        return self.rebuff is not None and self.rebuff.rebuff is Rebuff.REFUSED

    @property
    def unclear_tries(self) -> int:
        return self.tries - self.clear_failures

    @property
    def may_arrive(self) -> bool:
        """Whether some try may yet turn up in the queue."""
        return self.unclear_tries > (self.handle is not None)


@frozen
class Attempt:
    """One execution of the command: planned, then claimed, then ended."""

    number: int
    opened_at: datetime
    # The action that starts this attempt.
    via: Action = Action.RESUBMIT
    delay: timedelta = timedelta()
    memory: int | None = None
    token: str | None = None
    handle: Handle | None = None
    # The scheduler's restart count for the run that carries this attempt.
    restarts: int = 0
    awaits_requeue: bool = False
    submitted_at: datetime | None = None
    claim: Claimed | None = None
    missing_since: datetime | None = None
    no_capacity: str | None = None
    end: Ended | None = None
    # The job as this attempt runs it, if it has been updated, and the updates new in this attempt.
    job: ResolvedJob | None = None
    updates: tuple[Changed, ...] = ()
    # Its owner has asked for the next attempt at once.
    interrupted: bool = False
    # It was claimed in a pack, so its token and its handle are those of its sweep's job.
    in_pack: bool = False
    has_idled: bool = False

    @property
    def ended_at(self) -> datetime | None:
        if self.end is None:
            return None
        ended_at = min(self.end.ended_at or self.end.at, self.end.at)
        return max(ended_at, self.claim.at) if self.claim else ended_at

    def lifetime(self, now: datetime) -> timedelta:
        return (self.ended_at or now) - self.claim.at if self.claim else timedelta()


@frozen
class Hold:
    """A hold on a job, which keeps its next attempt from starting."""

    actor: Actor
    since: datetime
    # The rule that asked for it.
    rule: int | None = None


@frozen
class StateChange:
    """An event that moved the job into a state or found it idle, and how its notice stands."""

    number: int
    state: State
    tries: int = 0
    delivered: bool = False
    idled: Idled | None = None


@frozen
class Upload:
    """How far uploading the outputs has got, for the latest attempt for which it began."""

    attempt: int = 0
    tries: int = 0
    last: Uploading | Uploaded | None = None
    error: str | None = None
    done: bool = False


@frozen
class JobState:
    """A job's state after `version` events. `attempts` is empty until the job has been opened."""

    version: int = 0
    # The format to which an event has raised the job.
    format: int = 1
    attempts: tuple[Attempt, ...] = ()
    submissions: dict[str, Submission] = field(default_factory=dict)
    outcome: State | None = None
    # Why the job has finished, where the last attempt's ending does not say.
    note: str = ""
    # The number of the first attempt since the job was last opened, when budgets began.
    first_attempt: int = 1
    hold: Hold | None = None
    # Whether the scheduler is known to hold the current attempt's job.
    held_in_queue: bool = False
    prepared: bool = False
    changes: tuple[StateChange, ...] = ()
    upload: Upload = Upload()
    updated_at: datetime | None = None
    # The job as it was last changed, and the changes that no attempt has taken up yet.
    revised: ResolvedJob | None = None
    updates: tuple[Changed, ...] = ()
    # The first attempt of the last opening that was cleared to be submitted.
    cleared: int = 0
    cleared_at: datetime | None = None
    # For a sweep, the turns that resubmits have added to those that it was submitted with.
    turns: tuple[Turn, ...] = ()
    # For a sweep, by token and handle: each pack's latest start, and the packs that are closed.
    started_packs: dict[tuple[str, Handle], PackStarted] = field(default_factory=dict)
    closed_packs: dict[tuple[str, Handle], PackClosed] = field(default_factory=dict)

    @property
    def attempt(self) -> Attempt:
        return self.attempts[-1]

    @property
    def finished(self) -> bool:
        return self.outcome is not None

    @property
    def is_closed(self) -> bool:
        """Whether the job has finished, or was never opened."""
        return self.finished or not self.attempts

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome
        if self.attempt.claim:
            return State.RUNNING
        return State.HELD if self.hold else State.PENDING

    @property
    def cause(self) -> Cause | None:
        """Why the job is neither running nor succeeded, or None while all is well."""
        if self.state is State.CANCELLED:
            return Cause.CANCELLED
        if self.state in (State.RUNNING, State.SUCCEEDED):
            return None
        if self.attempt.no_capacity and not self.finished:
            return Cause.NO_CAPACITY
        if self.hold and self.hold.actor not in (Actor.RULE, Actor.OWNER):
            return Cause.HELD
        causes = [attempt.end.ending.cause for attempt in self.since_opening if attempt.end]
        return next(filter(None, reversed(causes)), None)

    @property
    def opened_at(self) -> datetime:
        """When the ttl began. After a resubmit, that is when the job's wait was over."""
        has_waited = self.cleared == self.first_attempt > 1
        return (self.cleared_at if has_waited else None) or self.since_opening[0].opened_at

    @property
    def kept_until(self) -> datetime | None:
        """When a job that has crashed under `debug` gives its nodes up."""
        end = self.attempt.end
        if self.outcome is State.FAILED and end and end.decision.kept_seconds:
            return end.at + timedelta(seconds=end.decision.kept_seconds)
        return None

    def is_kept(self, now: datetime) -> bool:
        return self.kept_until is not None and now < self.kept_until

    def can_be_cancelled(self, now: datetime) -> bool:
        return self.outcome in (None, State.ESCALATED) or self.is_kept(now)

    @property
    def unuploaded(self) -> Attempt | None:
        """The last attempt to have run and ended, unless its outputs have been uploaded."""
        last = next((each for each in reversed(self.attempts) if each.claim and each.end), None)
        return None if last and last.number == self.upload.attempt and self.upload.done else last

    @property
    def upload_error(self) -> str | None:
        attempt = self.unuploaded
        return self.upload.error if attempt and attempt.number == self.upload.attempt else None

    @property
    def since_opening(self) -> tuple[Attempt, ...]:
        """The attempts since the job was last opened or reopened."""
        return self.attempts[self.first_attempt - 1 :]

    @property
    def spent(self) -> Counter[int]:
        """How much of its budget each rule has spent, by position."""
        decisions = [attempt.end.decision for attempt in self.since_opening if attempt.end]
        return Counter(each.rule for each in decisions if each.spends and each.rule is not None)

    @property
    def submission(self) -> Submission | None:
        """The submission that carries the current attempt."""
        return self.submissions.get(self.attempt.token or "")

    @property
    def handles(self) -> set[Handle]:
        """All the scheduler's jobs that this job is known to have had."""
        submitted = (each.handle for each in self.submissions.values())
        return set(filter(None, (*submitted, *(each.handle for each in self.attempts))))

    @property
    def last_handle(self) -> Handle | None:
        """The scheduler's job that carries the current attempt, or else carried the latest."""
        return next((each.handle for each in reversed(self.since_opening) if each.handle), None)

    @property
    def follow_ups(self) -> list[Submission]:
        """The follow-up jobs behind this job's own runs since its last opening, oldest first."""
        return [
            each
            for each in self.submissions.values()
            if each.intent.follow_up and each.intent.awaits is None
            if each.attempt >= self.first_attempt
        ]

    @property
    def waiting_follow_ups(self) -> list[Submission]:
        """The follow-up jobs that wait for other jobs than this one, oldest first."""
        return [each for each in self.submissions.values() if each.intent.awaits is not None]

    @property
    def packs(self) -> list[Submission]:
        """The submissions of a sweep's packs, oldest first."""
        return [each for each in self.submissions.values() if each.intent.pack]

    def pack(self, token: str) -> Pack:
        """Return what the pack with this token has asked for."""
        if (pack := self.submissions[token].intent.pack) is None:
            raise LookupError(f"{token} is no pack")
        return pack

    @property
    def open_packs(self) -> list[tuple[str, Handle]]:
        """The token and the handle of each pack that is not closed, late twins included."""
        submitted = [(each.token, each.handle) for each in self.packs if each.handle]
        known = dict.fromkeys((*submitted, *self.started_packs))
        return [each for each in known if each not in self.closed_packs]

    @property
    def is_followed(self) -> bool:
        """Whether a follow-up job has been queued behind the scheduler's latest job."""
        return any(each.handle for each in self.follow_ups if each.intent.after == self.last_handle)

    @property
    def never_queued(self) -> bool:
        """Whether the first submission failed for certain, so the scheduler never had the job."""
        # A sweep fails with a note, and a packed member with no submission. Neither has a job.
        is_failed = self.outcome is State.FAILED and bool(self.submissions)
        return is_failed and not (self.handles or self.note)

    @property
    def awaits_first_job(self) -> bool:
        """Whether, since the last opening, no attempt has ended and no submission succeeded."""
        recent = (each for each in self.submissions.values() if each.attempt >= self.first_attempt)
        return len(self.since_opening) == 1 and not any(each.handle for each in recent)
