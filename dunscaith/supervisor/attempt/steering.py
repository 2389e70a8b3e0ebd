"""Decides which order an attempt's shims get: to run, to stop, to dump their stacks or to kill.

This is where a silent node is given up as lost, and where a stall is detected. The reason for each
order goes into `Findings`, from which a pass later names the cause.
"""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from dunscaith.engine.grace import attempt_grace
from dunscaith.engine.observing.takeover import PACK_NODE, SUCCESSOR
from dunscaith.node.protocol import SCRIPT_TASK, Order
from dunscaith.policy.evidence import Findings, Outcome
from dunscaith.policy.grace import is_asked_for
from dunscaith.policy.hangs import Hang
from dunscaith.policy.training import time_to_save
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.heartbeat import Heartbeat, Shim, nodes_of
from dunscaith.supervisor.attempt.pace import Pace
from dunscaith.supervisor.attempt.poller import Poller
from dunscaith.supervisor.attempt.readiness import Readiness
from dunscaith.supervisor.attempt.rescues import Rescues
from dunscaith.supervisor.attempt.script_signals import ScriptSignals
from dunscaith.supervisor.attempt.srun import part_tasks
from dunscaith.supervisor.attempt.stop_sequence import StopSequence
from dunscaith.supervisor.attempt.time_warning import TimeWarning
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.task_config import write_hosts

# All in seconds.
# For starting tasks to show any progress. A site's prolog can take minutes.
LAUNCH_TIMEOUT = 600
# stallAfter shortens that timeout, but not below this.
SHORTEST_LAUNCH_TIMEOUT = 20
# For the original failure to be reported, once tasks have failed for the loss of a peer.
PEER_FAILURE_TIMEOUT = 3
# For the shims to dump their workers' stacks.
DUMP_TIMEOUT = 20
# For the tasks to save when the allocation is not about to end, unless `grace` is set.
SHORTEST_SAVE_TIMEOUT = 120
# Before a hang is believed, the record root must have worked within this time, and not failed.
ROOT_AGE = 12


class Steering:
    """Reads the heartbeat, the poller and the server's readiness, and gives the shims orders."""

    def __init__(
        self,
        record: Record,
        claim: Claimed,
        machine: BatchMachine,
        heartbeat: Heartbeat,
        poller: Poller,
        readiness: Readiness | None,
    ) -> None:
        self._record, self._claim, self._machine, self._job = record, claim, machine, record.job
        self._heartbeat, self._poller, self._readiness = heartbeat, poller, readiness
        self._parts = [part_tasks(record.job, part) for part in range(len(record.job.parts))]
        self._script = None
        if record.job.is_batch:
            self._parts = [range(record.job.task_count)]
            self._script = ScriptSignals(record.job.script_warning, machine, heartbeat, poller)
        self._grace = attempt_grace(record, claim)
        self._sequence = StopSequence(heartbeat, self._parts)
        self._pace, self._rescues = Pace(record, claim, heartbeat), Rescues(heartbeat)
        self.warning = TimeWarning(self._grace.length, poller, machine.time())
        # In a pack, it is the supervisor that ends an attempt at its time limit.
        self._limit = TimeWarning(
            timedelta() if record.job.is_packed else None, poller, machine.time()
        )
        self._timed_out_at: float | None = None
        self.findings = Findings()
        # The shims that have been given up for their silence, by task.
        self.lost: dict[int, Shim] = {}
        # When the tasks were told to stop, and when they were found hung or told to die.
        self.stopped_at: datetime | None = None
        self.ended_at: datetime | None = None
        # By the monotonic clock: the latest order, the first failure of a task, and the latest
        # ending signal that the scheduler has been asked about.
        self.ordered_at = machine.monotonic()
        self._failing_since: float | None = None
        self._queried_signal: float | None = None

    def steer(self, launched_at: float, has_srun_exited: bool) -> None:
        """Give whichever order is due. `launched_at` is when srun was last started."""
        heartbeat, poller, now = self._heartbeat, self._poller, self._machine.monotonic()
        heartbeat.signals_every_process = poller.signals_every_process
        heartbeat.spares_script = self._spares_script
        self._pace.note_slow_rank()
        poller.counts = heartbeat.counts
        poller.quiet_tasks = quiet = heartbeat.quiet_tasks(launched_at)
        self._note_failures(now)
        self._rescues.attend(now, quiet, self._rescue_timeout())
        # First, so that a task which dies of the stop does not cost the others their save.
        if heartbeat.signalled and heartbeat.order < Order.STOP:
            if not poller.signs:
                poller.ask_scheduler()
            self.give(Order.STOP)
        if has_srun_exited and heartbeat.order < Order.STOP:
            self.give(Order.KILL)
        elif heartbeat.order < Order.KILL and self._must_kill(now):
            if poller.end or self._rescues.allow_kill(now, self._rescue_timeout()):
                self.give(Order.KILL)
        elif heartbeat.order is Order.WAIT and len(heartbeat.ready) == self._job.task_count:
            self._start_commands()
        self._note_finisher()
        self.kill_after_script()
        if poller.signs != self.findings.signs:
            self._note(signs=poller.signs)
        self._stop_if_due()
        self._signal_script()
        self.advance_stop()
        self._check_progress(now)
        if self._machine.terminated_at and self._record.author.role in (SUCCESSOR, PACK_NODE):
            self._verify_ending_signal()

    def give(self, order: Order) -> None:
        """Give the shims an order, unless they already have that order or a later one."""
        self._heartbeat.spares_script = self._spares_script
        if order > self._heartbeat.order:
            self.ordered_at = self._machine.monotonic()
            if order is Order.STOP:
                self.stopped_at = self.now()
            if order is Order.KILL:
                self.ended_at = self.ended_at or self.now()
            self._heartbeat.give(order)

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._machine.time(), UTC)

    def _note(self, **findings: object) -> None:
        self.findings = self.findings.model_copy(update=findings)
        self._poller.save_findings(self.findings)

    # Starting

    def unheard_nodes(self) -> tuple[str, ...]:
        """List the nodes that have a task whose shim has never been heard."""
        heard = Counter(shim.node for shim in self._heartbeat.shims.values())
        script = (self._claim.supervisor_node,) if self._script else ()
        return tuple(Counter(self._claim.nodes * self._job.tasks_per_node + script) - heard)

    def _start_commands(self) -> None:
        """Tell the shims, which are all ready, where their workers meet, and to run."""
        heartbeat, job = self._heartbeat, self._job
        firsts = [heartbeat.shims[tasks[0]] for tasks in self._parts]
        heartbeat.masters = [
            (job.host_name(shim.node) if job.rendezvous_host else self._address(shim), shim.port)
            for shim in firsts
        ]
        if job.roles:
            addresses = [self._address(shim) for _, shim in sorted(heartbeat.shims.items())]
            with suppress(OSError):
                write_hosts(self._record, self._claim.attempt, addresses)
        if self._readiness:
            self._readiness.start(firsts[0].node, self._address(firsts[0]), firsts[0].server_port)
        self.give(Order.RUN)

    def _address(self, shim: Shim) -> str:
        """Return an address of a shim's node that another node has been seen to reach."""
        if shim.node != self._claim.supervisor_node:
            return str(shim.address[0]).removeprefix("::ffff:")
        others = (each.via for each in self._heartbeat.shims.values() if each.node != shim.node)
        return next(others, shim.via)

    # Stopping

    def advance_stop(self) -> None:
        """During a stop, let the next programs have the stop signal if their turn has come."""
        if self._heartbeat.order is not Order.STOP:
            return
        machine, poller, now = self._machine, self._poller, self._machine.monotonic()
        waited, deadline = now - self.ordered_at, poller.deadline
        if machine.terminated_at:
            left = machine.terminated_at + self._job.kill_wait - now
        elif poller.end or self.findings.finisher:
            left = self._job.kill_wait - waited
        elif deadline and (self.findings.warned_at or self._timed_out_at or poller.signs):
            left = deadline + self._job.kill_wait - machine.time()
        else:
            left = self._save_timeout() - waited
        self._sequence.advance(now, waited, left)
        self._rescues.attend_stop(now, waited, left)

    def _stop_if_due(self) -> None:
        heartbeat, poller, machine = self._heartbeat, self._poller, self._machine
        # Some sites begin a preemption's grace time with no signal to the tasks.
        is_preempted = any(sign.cause is Cause.PREEMPTED for sign in poller.signs)
        if machine.terminated_at or poller.end or self.findings.finisher or is_preempted:
            self.give(Order.STOP)
        if self._timed_out_at is None and self._limit.has_come(machine.time()):
            self._timed_out_at = machine.monotonic()
            if heartbeat.order < Order.STOP:
                self._note(timed_out=True)
            self.give(Order.STOP)
        if heartbeat.order >= Order.STOP:
            return
        self.warning.grace = self._grace.allowing_for(heartbeat.counts)
        if machine.has_notice:
            self.warning.poll_deadline(machine.time())
        if self._must_warn():
            self._note(warned_at=self.now(), grace=self.warning.grace)
            self.give(Order.STOP)
        elif poller.interrupted:
            self._note(interrupted_at=self.now())
            self.give(Order.KILL if heartbeat.order is Order.WAIT else Order.STOP)

    def _must_warn(self) -> bool:
        """Tell whether to stop the tasks because the time limit is near.

        A job that sets `grace` or `stopSignal` is always warned. A job that only has a rule for the
        time limit is warned only if its command looks able to save, since it may otherwise yet
        finish before the limit.
        """
        now, grace, sequence = self._machine.time(), self._grace, self._sequence
        if not is_asked_for(self._job.policy):
            self._heartbeat.ask_kinds(self.warning.is_near(now))
            if not (self._heartbeat.asks_kinds and sequence.could_save(grace.was_cut_short)):
                return False
            if grace.was_wasted and not sequence.uses_callbacks:
                return False
        return self.warning.has_come(now)

    def _save_timeout(self) -> float:
        """Return the seconds that tasks get to save when the allocation is not about to end."""
        seconds = self.warning.grace.total_seconds() if self.warning.grace else 0
        return seconds if self._job.resilience.grace else max(seconds, SHORTEST_SAVE_TIMEOUT)

    def _verify_ending_signal(self) -> None:
        """Forget an ending signal if the scheduler shows that the job still runs.

        Unlike a batch script, a step is also signalled when a preemption's grace time begins.
        """
        if self._queried_signal != self._machine.terminated_at:
            self._queried_signal = self._machine.terminated_at
            self._poller.ask_scheduler()
        elif self._poller.is_running:
            self._machine.terminated_at = None

    # A batch job's script

    def kill_after_script(self) -> None:
        """End the steps that a script has left in the background."""
        if self._script and SCRIPT_TASK in self._heartbeat.reports:
            self.give(Order.KILL)

    @property
    def _spares_script(self) -> bool:
        """Whether a stop is only for the steps, as at the start of a preemption's grace time."""
        poller, is_warned = self._poller, bool(self.findings.grace or self._timed_out_at)
        is_ending = self._machine.terminated_at is not None
        if self._record.author.role == PACK_NODE:  # whose signal may be that of a grace time
            has_answer = self._queried_signal and poller.answered_at >= poller.asked_at
            is_ending = is_ending and bool(has_answer) and not poller.is_running
        return not (is_ending or poller.end or self._is_cut_short or is_warned)

    @property
    def _is_cut_short(self) -> bool:
        """Whether it is dunscaith that ends the attempt, for its owner or for its idle GPUs."""
        return self._poller.interrupted or self.findings.idle_at is not None

    def _signal_script(self) -> None:
        if self._script is None:
            return
        self._script.forward()
        if not self.findings.warned_at and self._script.warn_if_due():
            self._note(warned_at=self.now())
            if self._script.stops_steps:
                self.give(Order.STOP)

    # Roles that finish

    def note_late_finisher(self) -> None:
        """Note a role that exited 0 and created its done file after the order to stop.

        `_note_finisher` looks only until that order. Call this when the tasks have ended.
        """
        if self._job.roles and self.stopped_at and not self.findings.finisher:
            paths = self._record.paths.attempt(self._claim.attempt)
            with suppress(OSError):
                names = self._record.listing(paths.directory)
                for role in self._roles_that_exited_zero():
                    if paths.done_file(role).name in names:
                        self._note(finisher=role)

    def _note_finisher(self) -> None:
        """Note a role that has exited 0 and created its done file, which stops the other roles."""
        if self._heartbeat.order is not Order.RUN or self._heartbeat.all_reported:
            return
        for role in self._roles_that_exited_zero():
            self._poller.look_for_done_file(role)
            if self._poller.has_done_file.get(role):
                self._note(finisher=role)

    def _roles_that_exited_zero(self) -> list[str]:
        reports, roles = self._heartbeat.reports, enumerate(self._job.roles)
        clean = {task for task, report in reports.items() if report.outcome is Outcome.EXITED_ZERO}
        return [part.role for index, part in roles if clean.issuperset(self._parts[index])]

    # Failures and stalls

    def _note_failures(self, now: float) -> None:
        """Note when the first task failed, and which shims are lost."""
        heartbeat, leased = self._heartbeat, self._job.policy.leased
        on_disk = self._poller.reports.values()
        # A shim that cannot be heard may still write its report. It counts as lost all the same
        # if being cut off is what ended its task.
        for report in on_disk:
            if report.is_own_doing(leased):
                heartbeat.take_report(report)
        reports = (*heartbeat.reports.values(), *on_disk)
        has_failed = any(each.outcome is not Outcome.EXITED_ZERO for each in reports)
        if self._failing_since is None and (heartbeat.failures or has_failed):
            self._failing_since = now
        # Without a lease, silence alone ends nothing: the network may be back in a minute.
        silent = heartbeat.timed_out_shims() if leased or self._failing_since is not None else {}
        if silent.keys() - self.lost.keys():
            self.lost |= silent
            self._note(lost=nodes_of(self.lost.values()))

    def _must_kill(self, now: float) -> bool:
        heartbeat, end = self._heartbeat, self._poller.end
        if self.lost or (end and end.ending.cause is not Cause.CANCELLED):
            return True
        if self._readiness and self._readiness.problem:
            return True
        if heartbeat.order is Order.DUMP:
            done = heartbeat.dumped | heartbeat.reports.keys()
            return len(done) == self._job.task_count or now - self.ordered_at > DUMP_TIMEOUT
        if heartbeat.order is Order.STOP:
            return self._has_stop_timed_out(now)
        if self._failing_since is None:
            return False
        secondary = [failure.follows_peer for failure in heartbeat.failures.values()]
        awaits_original = bool(secondary) and all(secondary)
        return not awaits_original or now - self._failing_since > PEER_FAILURE_TIMEOUT

    def _rescue_timeout(self) -> float:
        return max(SHORTEST_SAVE_TIMEOUT, time_to_save([self._heartbeat.counts]).total_seconds())

    def _has_stop_timed_out(self, now: float) -> bool:
        poller, waited, kill_wait = self._poller, now - self.ordered_at, self._job.kill_wait
        if self._timed_out_at is not None and now - self._timed_out_at > kill_wait:
            return True
        if poller.end or self.findings.finisher:
            return waited > kill_wait
        if (ignored_since := self._sequence.ignored_since) and now - ignored_since > kill_wait:
            return True
        # The remaining tasks may be saving, so they have until the allocation ends, if it is to.
        if self.findings.warned_at or poller.signs or self._machine.terminated_at:
            return False
        has_trouble = self._failing_since is not None or bool(self._heartbeat.lingering)
        return waited > self._save_timeout() and (has_trouble or self._is_cut_short)

    def _check_progress(self, now: float) -> None:
        """End an attempt that stalls, hangs or leaves its GPUs idle, or whose launch times out."""
        heartbeat, stall_after = self._heartbeat, self._job.resilience.stall_after
        timeout = stall_after.total_seconds() if stall_after else None
        # The survivors of a fault are silent while they save.
        is_running = heartbeat.order is Order.RUN and not (self.lost or self._failing_since)
        if is_running and timeout and self._is_silent(now, timeout):
            self._dump(stalled=True, hang=self._pace.culprit())
        elif is_running and self._readiness and self._readiness.is_hung:
            self._dump(hung=True)
        elif is_running and not timeout and (hang := self._find_hang(now)):
            self._dump(hang=hang)
        elif is_running and self._are_gpus_idle(now):
            self._note(idle_at=self.now())
            self.give(Order.STOP)  # it may be training on the processor, and so have steps to save
        elif heartbeat.order is Order.WAIT:
            shortened = max(timeout or LAUNCH_TIMEOUT, SHORTEST_LAUNCH_TIMEOUT)
            overdue = now - heartbeat.output_at > LAUNCH_TIMEOUT
            if overdue or (shortened < LAUNCH_TIMEOUT and self._is_silent(now, shortened)):
                late = (s for task, s in heartbeat.shims.items() if task not in heartbeat.ready)
                unheard, unready = self.unheard_nodes(), nodes_of(late)
                self._note(stalled=not overdue, unheard=unheard, unready=unready)
                self.give(Order.KILL)

    def _dump(self, **findings: object) -> None:
        self.ended_at = self.now()
        self._note(**findings)
        self.give(Order.DUMP)

    def _find_hang(self, now: float) -> Hang | None:
        """Look for a hang, unless a quiet node or an outage of the root may be what holds it up."""
        poller = self._poller
        poller.tests_root = self._pace.is_quiet()
        has_root = now - poller.root_worked_at < ROOT_AGE < now - poller.root_failed_at
        is_known = poller.tests_root and has_root and not poller.quiet_tasks
        return self._pace.hang(poller.earlier or [], poller.hangs) if is_known else None

    def _is_silent(self, now: float, seconds: float) -> bool:
        """Tell whether no task has printed for some seconds. Test the root after half of them."""
        output_at = self._heartbeat.output_at
        self._poller.tests_root = now - output_at > seconds / 2
        return self._has_lasted(now, output_at, seconds)

    def _are_gpus_idle(self, now: float) -> bool:
        """Tell whether no GPU has worked for `idleAfter`."""
        usage, limit = self._poller.usage.latest, self._job.resilience.idle_after
        if not (limit and usage and usage.is_all_idle):
            return False
        self._poller.tests_root = True
        since = max(now - usage.idle_seconds, self.ordered_at)
        return self._has_lasted(now, since, limit.total_seconds())

    def _has_lasted(self, now: float, since: float, seconds: float) -> bool:
        """Tell whether some seconds have passed, in which the root could be written."""
        since = max(since, self._poller.root_failed_at)
        return now - since > seconds and self._poller.root_worked_at > since + seconds / 2
