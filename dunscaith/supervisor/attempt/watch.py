"""A step's dealings with the scheduler and the record root, which must not stall its heartbeat."""

from collections.abc import Collection
from contextlib import suppress

from dunscaith.adapter import Phase
from dunscaith.engine.host import Host
from dunscaith.engine.observing.observe import expiry
from dunscaith.engine.observing.stop import signals_every_process
from dunscaith.errors import DunscaithError
from dunscaith.policy.evidence import Findings, Sign, TaskReport
from dunscaith.records.events import Claimed, Ended
from dunscaith.records.record import Record
from dunscaith.records.reports import read_task_reports, write_report
from dunscaith.supervisor.machine import BatchMachine

FIRST_GLANCE = 0.5
LONGEST_GLANCE = 5


class Watch:
    """The step sets what it wants as attributes. The answers appear so too, and ring the bell."""

    def __init__(self, host: Host, record: Record, claim: Claimed, machine: BatchMachine) -> None:
        self._host, self._claim, self._machine = host, claim, machine
        # The step's own record belongs to the main thread.
        self._record, self._steps_record = host.root.record(record.id), record
        timeout = record.job.resilience.node_timeout.total_seconds()
        self._interval = min(timeout / 4, LONGEST_GLANCE)
        self._woken, self._closed = machine.event(), False

        self.deadline = claim.deadline.timestamp() if claim.deadline else None
        self.asked_at = self.answered_at = 0.0
        self.signs: tuple[Sign, ...] = ()
        self.signals_every_process = False
        # The latest answer showed the run as running.
        self.runs_on = False
        # Someone else has recorded the attempt's end.
        self.end: Ended | None = None
        # Its owner has asked for the next attempt.
        self.interrupted = False
        # The tasks whose reports are looked for in their files, and those that have been found.
        self.quiet: Collection[int] = ()
        self.reports: dict[int, TaskReport] = {}
        # For each role that has exited 0, whether it created its done file, once that is known.
        self.done: dict[str, bool | None] = {}
        # Whether to try the root, and when it last could and could not be written.
        self.probing = False
        self.well_at = self.sick_at = 0.0
        self._findings = self._written = Findings()
        machine.background(self._watch)
        machine.background(self._learn_site)

    def ask_scheduler(self) -> None:
        self.asked_at, self.runs_on = self._machine.time(), False
        self._machine.background(self._ask_scheduler)

    def ask_if_done(self, role: str) -> None:
        if role not in self.done:
            self.done[role] = None
            self._woken.set()

    def keep(self, findings: Findings) -> None:
        """Write them down, in case this process is killed before it can report."""
        self._findings = findings
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _ask_scheduler(self) -> None:
        claim = self._claim
        with suppress(DunscaithError, OSError):
            for run in self._host.scheduler(self._steps_record).queue(claim.handle.cluster):
                if (run.handle, run.token) != (claim.handle, claim.token):
                    continue
                signs = run.signs if run.restarts == claim.restarts else run.earlier_signs
                self.signs = tuple(dict.fromkeys(self.signs + signs))
                if run.restarts == claim.restarts:
                    self.deadline = run.end.timestamp() if run.end else None
                    self.runs_on = run.phase is Phase.RUNNING
        self.answered_at = self._machine.time()
        self._machine.wake_up()

    def _learn_site(self) -> None:
        with suppress(DunscaithError, OSError):
            self.signals_every_process = signals_every_process(self._host, self._steps_record)

    def _watch(self) -> None:
        interval = FIRST_GLANCE
        while True:
            self._woken.wait(interval)
            self._woken.clear()
            if self._closed:
                return
            for look in (self._write_findings, self._read_record, self._read_files, self._probe):
                with suppress(DunscaithError, OSError):  # the next glance tries again
                    look()
            interval = self._interval

    def _write_findings(self) -> None:
        if (findings := self._findings) is not self._written:
            write_report(self._record, self._claim.attempt, findings)
            self._written = findings

    def _read_record(self) -> None:
        record = self._record
        if self.end is not None:
            return
        try:
            if expired := expiry(record.job, record.refresh(), self._host.root.now()):
                record.append(expired)
        finally:  # the end may lie before an event that cannot be read
            for mine in record.state.attempts[self._claim.attempt - 1 : self._claim.attempt]:
                if (self.end, self.interrupted) != (mine.end, mine.interrupted):
                    self.end, self.interrupted = mine.end, mine.interrupted
                    self._machine.wake_up()

    def _read_files(self) -> None:
        record, paths = self._record, self._record.paths.attempt(self._claim.attempt)
        if self.quiet and (found := read_task_reports(record, self._claim.attempt, self.quiet)):
            self.reports = self.reports | found
            self._machine.wake_up()
        for role in [role for role, done in dict(self.done).items() if done is None]:
            self.done[role] = paths.done_file(role).name in record.listing(paths.directory)
            self._machine.wake_up()

    def _probe(self) -> None:
        if self.probing and self._record.is_writable():
            self.well_at = self._machine.monotonic()
        elif self.probing:
            self.sick_at = self._machine.monotonic()
