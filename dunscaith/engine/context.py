"""What the steps of a pass share for one job: its record, the queue, the caller and the clock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from dunscaith.adapter import Handle, Run, Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView
from dunscaith.frozen import frozen
from dunscaith.policy.custody import SubmitLimit
from dunscaith.records.events import Event
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.state import JobState

# A process records its intent, makes the call, and records the answer, all within this time.
IN_FLIGHT_TIMEOUT = timedelta(seconds=90)


@frozen
class Caller:
    """The process that is making the pass."""

    # The Slurm job that the caller runs in. `cleanup` spares it, but `make_room` may cancel it.
    own: Handle | None = None
    on_compute: bool = False
    # The attempt that the caller supervised and has seen end.
    witnessed: int | None = None
    # The nodes of the caller's pack on which the pack's own process has gone.
    silent_nodes: frozenset[str] = frozenset()
    # The attempt whose lost supervisor the caller is ready to replace.
    heir_to: int | None = None
    # The caller has already waited for a successor to replace the lost supervisor.
    has_waited: bool = False
    # The caller is about to exit, so any retry needs a follow-up job.
    leaving: bool = False
    # Seconds that a notifier may take. With 0, all deliveries are left to a later pass.
    notify_timeout: float = 30


@dataclass
class Context:
    host: Host
    record: Record
    view: QueueView
    caller: Caller = Caller()
    # False once this pass has changed the current attempt's job, which makes `view` out of date.
    view_is_current: bool = True
    # Every event that `view` calls for has been recorded.
    caught_up: bool = False
    # Why another pass has to follow soon. `retry` adds to this.
    retry_reasons: list[str] = field(default_factory=list)
    # This pass has asked the scheduler for the submit limit.
    has_asked_limit: bool = False
    # The running steps of the attempt's job, once this pass has asked for them.
    steps: Mapping[str, Collection[str]] | None = None
    # The tokens that this pass has submitted, and the jobs that it has cancelled.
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
        """Whether the caller supervised the current attempt, and has seen it end."""
        return self.caller.witnessed == self.state.attempt.number

    @property
    def is_heir(self) -> bool:
        """Whether the caller is ready to replace the current attempt's lost supervisor."""
        return self.caller.heir_to == self.state.attempt.number

    @property
    def is_watched(self) -> bool:
        """Whether cron makes passes for the job's cluster."""
        return self.host.root.has_watcher(self.job.cluster)

    @property
    def known_limit(self) -> SubmitLimit | None:
        """The submit limit that this process last found for the job."""
        return self.host.submit_limits.get(self.job.id)

    @property
    def needs_retry(self) -> bool:
        return bool(self.retry_reasons)

    def retry(self, reason: str) -> None:
        """Ask for another pass soon, since this one has to leave something undone."""
        self.retry_reasons.append(reason)

    def cancel(self, handle: Handle) -> None:
        self.scheduler.cancel(handle)
        self.cancelled.add(handle)

    def now(self) -> datetime:
        return self.host.root.now()

    def in_flight(self, intent: Event) -> bool:
        """Tell whether the writer of an event may still be making the call that it announces."""
        is_recent = self.now() - intent.at < IN_FLIGHT_TIMEOUT
        return is_recent and not self.host.has_died(intent.by)
