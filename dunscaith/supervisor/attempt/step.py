"""The main loop of one attempt: start its tasks, wait for their end, and report how they ended."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from dunscaith.engine.host import Host
from dunscaith.engine.observing.checkpoint import is_unchanged
from dunscaith.errors import DunscaithError
from dunscaith.node.protocol import Order
from dunscaith.policy.evidence import Outcome, Sign, SupervisorReport, TaskReport
from dunscaith.policy.lease import lease
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.records.training import remove_kept, write_counts
from dunscaith.supervisor.attempt.heartbeat import Heartbeat, choose_heirs, nodes_of
from dunscaith.supervisor.attempt.poller import Poller
from dunscaith.supervisor.attempt.readiness import Readiness
from dunscaith.supervisor.attempt.srun import Launch, Sruns
from dunscaith.supervisor.attempt.steering import Steering
from dunscaith.supervisor.attempt.usage import UsageLog
from dunscaith.supervisor.batch_script import PartCommand
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.preload import PRELOAD_DELAY, Preload
from dunscaith.supervisor.node_steps.preparation import NotPreparedError, Preparation
from dunscaith.supervisor.script_config import SCRIPT_PART

# All in seconds.
POLL_INTERVAL = 0.5
# For the shims to report, after the order to kill.
KILL_TIMEOUT = 120
# For srun to exit, and to print what the OOM killer has killed.
SRUN_EXIT_TIMEOUT = 10
# Reserved at the end of the scheduler's KillWait, to decide and to queue the next attempt.
DECISION_TIME = 3


class Step:
    """The job step that runs an attempt's tasks. `Steering` decides what they are told to do."""

    def __init__(self, host: Host, record: Record, claim: Claimed, machine: BatchMachine) -> None:
        self.record, self.claim, self.machine = record, claim, machine
        self.job = job = record.job
        self.adapter = host.adapter(job.adapter)
        self.timeout = job.resilience.node_timeout.total_seconds()
        heirs = choose_heirs(self.adapter, job, claim)
        self.heartbeat = Heartbeat(machine, job.task_count, self.timeout, heirs)
        self.usage = UsageLog(host, record, claim, machine, self.heartbeat)
        self.poller = Poller(host, record, claim, machine, self.usage)
        server = job.server
        self.readiness = Readiness(record, server, claim, machine.wake_up) if server else None
        self.sruns = Sruns(machine, record.disk, record.paths.attempt(claim.attempt).step_log)
        self.launch = Launch(host, record, claim, self.heartbeat, self.sruns, self._pause)
        self.steering = Steering(
            record, claim, machine, self.heartbeat, self.poller, self.readiness
        )
        self.unsaved = UnsavedMark(record, claim.attempt)
        self.needs_preload = bool(job.resilience.preload)

    def run(
        self, commands: Sequence[PartCommand], preparation: Preparation, preload: Preload
    ) -> SupervisorReport:
        """Launch the tasks, wait for their end, and return the report.

        If the scheduler is about to kill the supervisor, return while tasks may still be saving.
        """
        try:
            self.launch.start(commands, preparation)
        except NotPreparedError as error:
            report = self._report_not_started(error.node, error.message, error.signs)
            if self.machine.terminated_at:
                report = report.model_copy(update={"tasks": (), "terminated": True})
        except (OSError, DunscaithError) as error:
            message = f"the tasks cannot be launched: {error}"
            report = self._report_not_started(self.claim.supervisor_node, message)
        else:
            self._run_tasks(preload)
            report = self._report()
            self._write_counts()
            self._remove_kept_if_done()
            self._mark_if_unsaved()
        self._dismiss_shims()
        self._close()
        printed, _ = self.adapter.read_step_log(self.sruns.output())
        return report.model_copy(update={"signs": (*report.signs, *printed)})

    def linger(self) -> None:
        """Keep answering tasks that are still saving, until they exit or the job is killed."""
        while self.sruns.any_alive:
            self._listen()
            self.steering.kill_after_script()
            self.steering.advance_stop()
            self.unsaved.clear_if_saved()
            if self.heartbeat.all_reported:
                self._write_counts()
                self._dismiss_shims()

    def _run_tasks(self, preload: Preload) -> None:
        while True:
            without_srun = self.launch.retry_exited()
            if self._is_out_of_time():
                break
            if len(without_srun) == self.job.task_count:
                self.heartbeat.listen()  # for the last reports
                break
            if self._have_tasks_ended(without_srun):
                break
            self._listen()
            self.steering.steer(self.sruns.started_at, has_srun_exited=bool(without_srun))
            self._preload_when_due(preload)
        self.steering.note_late_finisher()

    def _is_out_of_time(self) -> bool:
        """Tell whether the scheduler is about to kill the supervisor."""
        signalled_at, now = self.machine.terminated_at, self.machine.monotonic()
        return bool(signalled_at and now - signalled_at > self.job.kill_wait - DECISION_TIME)

    def _have_tasks_ended(self, without_srun: set[int]) -> bool:
        """Tell whether every task has reported, or has been killed and is not worth waiting for."""
        heartbeat, steering = self.heartbeat, self.steering
        if heartbeat.order < Order.KILL:
            return heartbeat.all_reported
        if self.machine.monotonic() - steering.ordered_at > KILL_TIMEOUT:
            return True
        # A shim that has not been heard has not been told to run, and never will be.
        awaited = heartbeat.unreported().keys() - steering.lost.keys() - without_srun
        return not awaited and (not self.job.policy.leased or self._have_leases_ended())

    def _have_leases_ended(self) -> bool:
        """Tell whether each lost shim has reported, or has had to kill its task by now."""
        oldest = self.machine.monotonic() - lease(self.job.policy).total_seconds()
        lost, reports = self.steering.lost, self.heartbeat.reports
        return all(shim.heard_at < oldest for task, shim in lost.items() if task not in reports)

    def _listen(self) -> None:
        """Answer beats until a shim, a thread or a signal has news, or for POLL_INTERVAL."""
        heartbeat, machine = self.heartbeat, self.machine
        due = self.steering.warning.due() if heartbeat.order < Order.STOP else None
        ahead = due - machine.time() if due else POLL_INTERVAL
        until = machine.monotonic() + (min(POLL_INTERVAL, ahead) if ahead > 0 else POLL_INTERVAL)
        heartbeat.has_news = False
        while True:
            was_woken = machine.wait(heartbeat.socket, until - machine.monotonic())
            if (overslept := machine.monotonic() - until) > self.timeout / 4:
                heartbeat.discount_pause(overslept)
            heartbeat.listen()
            if heartbeat.has_news or was_woken or machine.monotonic() >= until:
                return

    def _pause(self, seconds: float) -> bool:
        """Answer beats for some seconds.

        Return False if the scheduler is ending the job, or another process has ended the attempt.
        """
        until = self.machine.monotonic() + seconds
        while self.machine.monotonic() < until and not self.machine.terminated_at:
            self._listen()
        return not (self.machine.terminated_at or self.poller.end)

    def _preload_when_due(self, preload: Preload) -> None:
        heartbeat, age = self.heartbeat, self.machine.monotonic() - self.steering.ordered_at
        if self.needs_preload and heartbeat.order is Order.RUN and age > PRELOAD_DELAY:
            self.needs_preload = False
            preload.start(self.claim, self.launch.parts, heartbeat.masters)

    def _report_not_started(
        self, node: str, message: str, signs: Iterable[Sign] = ()
    ) -> SupervisorReport:
        task = TaskReport(task=0, node=node, outcome=Outcome.NOT_STARTED, message=message)
        now = self.steering.now()
        return SupervisorReport(at=now, tasks=(task,), tasks_dead=True, signs=(*signs,))

    def _report(self) -> SupervisorReport:
        heartbeat, steering, reports = self.heartbeat, self.steering, self.heartbeat.reports
        maybe_alive = set(heartbeat.unreported())
        if self.job.policy.leased and self._have_leases_ended():
            maybe_alive -= steering.lost.keys()
        # A shim that has said why it never started was not lost.
        refused = {task for task, each in reports.items() if each.outcome is Outcome.NOT_STARTED}
        final = {
            "lost": nodes_of(shim for task, shim in steering.lost.items() if task not in refused),
            # A node that was heard only after the launch had timed out still counts as unheard.
            "unheard": steering.findings.unheard or steering.unheard_nodes(),
            "signs": self.poller.signs,
        }
        tasks = map(self.readiness.amend, reports.values()) if self.readiness else reports.values()
        return SupervisorReport(
            **dict(steering.findings) | final,
            at=steering.ended_at or steering.now(),
            tasks=tuple(tasks),
            tasks_dead=not (heartbeat.masters and maybe_alive),
            terminated=self.machine.terminated_at is not None,
        )

    def _write_counts(self) -> None:
        """Write the totals. They are final unless tasks may still be saving."""
        self.usage.close()
        counts = self.heartbeat.final_counts()
        is_final = self.heartbeat.all_reported or not self.machine.terminated_at
        if counts.trainings or counts.notes:
            with suppress(OSError):
                write_counts(self.record, self.claim.attempt, counts, is_final)

    def _remove_kept_if_done(self) -> None:
        heartbeat, paths = self.heartbeat, self.record.paths.attempt(self.claim.attempt)
        outcomes = {each.outcome for each in heartbeat.reports.values()}
        if (
            heartbeat.counts.trainings
            and heartbeat.all_reported
            and outcomes == {Outcome.EXITED_ZERO}
        ):
            with suppress(OSError):
                names = self.record.listing(paths.directory)
                if paths.stop_file.name not in names or paths.done_file("").name in names:
                    remove_kept(self.record)

    def _mark_if_unsaved(self) -> None:
        heartbeat, stopped_at = self.heartbeat, self.steering.stopped_at
        if heartbeat.masters and heartbeat.signalled and stopped_at:
            times = (stopped_at, *(each.signalled_at for each in heartbeat.reports.values()))
            self.unsaved.set_if_unsaved(min(filter(None, times)), self.steering.now())

    def _dismiss_shims(self) -> None:
        """Tell the shims to exit, and end srun, which would wait minutes for a lost node."""
        sruns, machine, all_reported = self.sruns, self.machine, self.heartbeat.all_reported
        if machine.terminated_at and not all_reported:
            return  # tasks may still be saving: see `linger`
        self.steering.give(Order.LEAVE)
        until = machine.monotonic() + (SRUN_EXIT_TIMEOUT if all_reported else 0)
        # End the tasks that are still starting. With roles they are left to time out instead,
        # for the reason that `kill_srun` gives.
        if not (all_reported or self.heartbeat.masters or self.job.roles):
            sruns.terminate()
            until += 1
        if machine.terminated_at:
            until = min(until, machine.terminated_at + self.job.kill_wait - DECISION_TIME)
        while sruns.any_alive and machine.monotonic() < until:
            self._listen()
        sruns.kill(keep_steps=bool(self.job.roles))

    def _close(self) -> None:
        self.poller.close()
        if self.readiness:
            self.readiness.close()
        if not self.job.debug:  # under debug, `exec` reads the config after the attempt's end
            for part in range(SCRIPT_PART + 1 if self.job.is_batch else len(self.job.parts)):
                self.record.disk.discard(self.record.paths.task_config(self.claim.attempt, part))
        if self.job.resilience.preload:
            with suppress(OSError):
                self.record.disk.remove_tree(self.record.paths.preload)
        if not self.sruns.any_alive:
            self.heartbeat.socket.close()


class UnsavedMark:
    """The file that says that an attempt was asked to stop, and wrote no checkpoint."""

    def __init__(self, record: Record, attempt: int) -> None:
        self._record, self._path = record, record.paths.attempt(attempt).unsaved
        self._asked_at: datetime | None = None

    def set_if_unsaved(self, asked_at: datetime, now: datetime) -> None:
        """Create the mark unless the checkpoint has changed since the tasks were asked to stop.

        Both times are by this node's clock, which may be ahead of the file server's.
        """
        directory = self._record.job.local_checkpoint
        if directory is None:
            return
        with suppress(OSError):
            asked_at -= max(now - self._record.now(), timedelta())
            if is_unchanged(directory, asked_at, self._record.job.log_places):
                self._record.disk.touch(self._path)
                self._asked_at = asked_at

    def clear_if_saved(self) -> None:
        """Remove the mark if a task has saved in the seconds after the attempt's recorded end."""
        directory, logs = self._record.job.local_checkpoint, self._record.job.log_places
        if directory and self._asked_at and not is_unchanged(directory, self._asked_at, logs):
            self._asked_at = None
            self._record.disk.discard(self._path)
