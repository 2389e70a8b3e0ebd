"""What the steps of a pass share for one job: its record, the queue, the caller and the clock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from dunscaith.adapter import Handle, Run, Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView
from dunscaith.records.events import Event
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.state import JobState

# How long another process may take to make a call that it has announced, and record the answer.
IN_FLIGHT = timedelta(seconds=90)


@dataclass(frozen=True)
class Caller:
    """Who is making the pass."""

    # The scheduler's job that the caller runs in, which the pass must not cancel.
    own: Handle | None = None
    on_compute: bool = False
    # The attempt that the caller supervised and has seen end.
    witnessed: int | None = None
    # The attempt whose lost supervisor the caller is ready to succeed.
    heir_to: int | None = None
    # The caller has already given a lost supervisor's heirs their time.
    has_waited: bool = False
    # The caller is about to exit, so whatever stays unsettled needs a follow-up job.
    leaving: bool = False
    # Seconds that a notifier may take. With none, all deliveries are left to a later pass.
    notify_timeout: float = 30


@dataclass
class Context:
    host: Host
    record: Record
    view: QueueView
    caller: Caller = Caller()
    # False once this pass has changed what the scheduler would say of the current attempt.
    fresh: bool = True
    # The record now holds all that the scheduler's answer called for.
    caught_up: bool = False
    # Something is owed that only a later pass can do.
    unsettled: bool = False
    # The scheduler has been asked in this pass whether it would take another job.
    has_asked_bar: bool = False
    # What it has said in this pass of the steps of the attempt's job, if it has been asked.
    steps: Mapping[str, Collection[str]] | None = None
    submitted: set[str] = field(default_factory=set)
    cancelled: set[Handle] = field(default_factory=set)

    @property
    def job(self) -> ResolvedJob:
        return self.record.job

    @property
    def state(self) -> JobState:
        return self.record.state

    @property
    def scheduler(self) -> Scheduler:
        return self.host.scheduler(self.record)

    @property
    def run(self) -> Run | None:
        """The current attempt's job in the queue."""
        return self.view.run(self.state.attempt.handle, self.state.attempt.token)

    @property
    def is_witness(self) -> bool:
        return self.caller.witnessed == self.state.attempt.number

    @property
    def is_heir(self) -> bool:
        return self.caller.heir_to == self.state.attempt.number

    @property
    def is_watched(self) -> bool:
        return self.host.root.has_watcher(self.job.cluster)

    def now(self) -> datetime:
        return self.host.root.now()

    def in_flight(self, announcement: Event) -> bool:
        """Whether the writer of an event may still be making the call that it announced."""
        recent = self.now() - announcement.at < IN_FLIGHT
        return recent and not self.host.has_died(announcement.by)
