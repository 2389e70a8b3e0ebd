"""Polls the record and queries the scheduler in threads, so that neither stalls the heartbeat."""

from collections.abc import Collection
from contextlib import suppress

from dunscaith.adapter import Phase
from dunscaith.engine.host import Host
from dunscaith.engine.observing.observe import expiry
from dunscaith.engine.observing.stop_race import signals_every_process
from dunscaith.errors import DunscaithError
from dunscaith.policy.evidence import Findings, Sign, TaskReport
from dunscaith.policy.hangs import Hang
from dunscaith.policy.training import Counts
from dunscaith.records.events import Claimed, Ended
from dunscaith.records.history import write_history
from dunscaith.records.record import Record
from dunscaith.records.reports import read_hangs, read_task_reports, write_report
from dunscaith.records.training import read_counts, write_counts
from dunscaith.supervisor.attempt.usage import UsageLog
from dunscaith.supervisor.machine import BatchMachine

# Seconds before the first poll of the record, and the most between polls.
FIRST_INTERVAL = 0.5
LONGEST_INTERVAL = 5
# So many of the attempts before this one show how long the job's phases take.
MOST_EARLIER = 20


class Poller:
    """Does an attempt's slow calls in the background, and keeps the results in its attributes.

    The main thread asks for work by calling a method, or by setting `quiet_tasks`, `counts` or
    `tests_root`. It is woken by an answer of the scheduler, and by news in the record.
    """

    def __init__(
        self, host: Host, record: Record, claim: Claimed, machine: BatchMachine, usage: UsageLog
    ) -> None:
        self._host, self._claim, self._machine, self.usage = host, claim, machine, usage
        # The polling thread refreshes a Record of its own, since the caller's is the main thread's.
        self._record, self._callers_record = host.root.record(record.id), record
        timeout = record.job.resilience.node_timeout.total_seconds()
        self._interval = min(timeout / 4, LONGEST_INTERVAL)
        self._woken, self._closed = machine.event(), False

        # As Unix times: the time limit, the latest query of the scheduler, and its latest answer.
        self.deadline = claim.deadline.timestamp() if claim.deadline else None
        self.asked_at = self.answered_at = 0.0
        self.signs: tuple[Sign, ...] = ()
        self.signals_every_process = False
        # The latest answer showed the run as running.
        self.is_running = False
        # The attempt's end, if another process has recorded it.
        self.end: Ended | None = None
        # The job's owner has asked for the next attempt.
        self.interrupted = False
        # The tasks whose reports are looked for in their files, and the reports found there.
        self.quiet_tasks: Collection[int] = ()
        self.reports: dict[int, TaskReport] = {}
        # For each role that has exited 0, whether it created its done file, once that is known.
        self.has_done_file: dict[str, bool | None] = {}
        # Whether to test that the root can be written, and when that last worked and failed.
        self.tests_root = False
        self.root_worked_at = self.root_failed_at = 0.0
        self._findings = self._written = Findings()
        self.counts = self._written_counts = Counts()
        # The earlier attempts' counts and hangs, which are read once this attempt trains.
        self.earlier: list[Counts] | None = None
        self.hangs: list[Hang] = []
        machine.background(self._poll)
        machine.background(self._read_site_settings)

    def ask_scheduler(self) -> None:
        self.asked_at, self.is_running = self._machine.time(), False
        self._machine.background(self._ask_scheduler)

    def look_for_done_file(self, role: str) -> None:
        if role not in self.has_done_file:
            self.has_done_file[role] = None
            self._woken.set()

    def save_findings(self, findings: Findings) -> None:
        """Have a thread write the findings to the record, in case the supervisor is killed."""
        self._findings = findings
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _ask_scheduler(self) -> None:
        claim = self._claim
        with suppress(DunscaithError, OSError):
            for run in self._host.scheduler(self._callers_record).queue(claim.handle.cluster):
                if (run.handle, run.token) != (claim.handle, claim.token):
                    continue
                signs = run.signs if run.restarts == claim.restarts else run.earlier_signs
                self.signs = tuple(dict.fromkeys(self.signs + signs))
                if run.restarts == claim.restarts:
                    end = claim.deadline_at(run.end)
                    self.deadline = end.timestamp() if end else None
                    self.is_running = run.phase is Phase.RUNNING
        self.answered_at = self._machine.time()
        self._machine.wake_up()

    def _read_site_settings(self) -> None:
        with suppress(DunscaithError, OSError):
            self.signals_every_process = signals_every_process(self._host, self._callers_record)

    def _poll(self) -> None:
        polls = [self._write_findings, self._read_record, self._read_files, self._test_root]
        polls += [self._read_history, self.usage.poll]
        interval = FIRST_INTERVAL
        while True:
            self._woken.wait(interval)
            self._woken.clear()
            if self._closed:
                return
            for poll in polls:
                with suppress(DunscaithError, OSError):  # the next poll tries again
                    poll()
            interval = self._interval

    def _write_findings(self) -> None:
        if (findings := self._findings) is not self._written:
            write_report(self._record, self._claim.attempt, findings)
            self._written = findings
        if (counts := self.counts) != self._written_counts:
            write_counts(self._record, self._claim.attempt, counts, is_final=False)
            self._written_counts = counts

    def _read_record(self) -> None:
        """Record the job as cancelled if its ttl has run out, and read `end` and `interrupted`."""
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
        quiet = self.quiet_tasks
        if quiet and (found := read_task_reports(record, self._claim.attempt, quiet)):
            self.reports = self.reports | found
            self._machine.wake_up()
        for role in [role for role, done in dict(self.has_done_file).items() if done is None]:
            self.has_done_file[role] = paths.done_file(role).name in record.listing(paths.directory)
            self._machine.wake_up()

    def _read_history(self) -> None:
        record = self._record
        if self.earlier is None and self.counts.trainings:
            ends = [each.end for each in record.state.attempts[-MOST_EARLIER:] if each.end]
            self.hangs = read_hangs(record, ((each.attempt, each.ending) for each in ends))
            self.earlier = [read_counts(record, each.attempt) for each in ends]
            if record.job.policy.reruns and record.job.resilience.save_every is None:
                write_history(self._host.root, record, self.earlier)

    def _test_root(self) -> None:
        if self.tests_root and self._record.is_writable():
            self.root_worked_at = self._machine.monotonic()
        elif self.tests_root:
            self.root_failed_at = self._machine.monotonic()
