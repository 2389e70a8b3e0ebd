"""Runs one attempt's tasks, from their launch to the report of their end."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from dunscaith.engine.grace import attempt_grace
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import SUCCESSOR
from dunscaith.errors import DunscaithError
from dunscaith.node.protocol import Order
from dunscaith.policy.evidence import Findings, Outcome, Sign, SupervisorReport, TaskReport
from dunscaith.policy.grace import is_asked_for
from dunscaith.policy.lease import lease
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.heartbeat import Heartbeat, TaskState
from dunscaith.supervisor.attempt.launch import Launch
from dunscaith.supervisor.attempt.readiness import Readiness
from dunscaith.supervisor.attempt.srun import Launchers, PartCommand
from dunscaith.supervisor.attempt.turns import Turns
from dunscaith.supervisor.attempt.unsaved import Unsaved
from dunscaith.supervisor.attempt.warning import TimeWarning
from dunscaith.supervisor.attempt.watch import Watch
from dunscaith.supervisor.batch import heirs
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.preload import HEAD_START, Preload
from dunscaith.supervisor.node_steps.preparation import NotPreparedError, Preparation

# All in seconds.
TICK = 0.5
# For the tasks to come any closer to ready. A site's prolog can take minutes.
LAUNCH_LIMIT = 600
# stallAfter shortens that, but no further than this.
SHORTEST_LAUNCH_LIMIT = 20
# For the first failure to show, once tasks have begun to fail for the loss of a peer.
PEER_FAILURE_WAIT = 3
DUMP_LIMIT = 20
KILL_LIMIT = 120
# For the launcher to exit, and to say what the kernel killed for memory.
LAUNCHER_LIMIT = 10
# Kept from the scheduler's wait before it kills, to decide and to queue the successor.
DECISION_TIME = 3
# The least time to save at a stop that no end of the allocation follows, unless `grace` is set.
SHORTEST_STOP = 120


class Step:
    def __init__(self, host: Host, record: Record, claim: Claimed, machine: BatchMachine) -> None:
        self.host, self.record, self.claim, self.machine = host, record, claim, machine
        self.job, self.resilience = record.job, record.job.resilience
        self.adapter, self.paths = (
            host.adapter(self.job.adapter),
            record.paths.attempt(claim.attempt),
        )
        self.count, self.leased = self.job.task_count, self.job.policy.leased
        self.timeout = self.resilience.node_timeout.total_seconds()
        self.heartbeat = Heartbeat(machine, self.count, self.timeout, heirs(host, self.job, claim))
        self.watch = Watch(host, record, claim, machine)
        self.grace = attempt_grace(record, claim)
        self.warning = TimeWarning(self.grace.length, self.watch, machine.time())
        server = self.job.server
        self.readiness = Readiness(record, server, claim, machine.wake_up) if server else None
        self.launchers = Launchers(machine, record.disk, self.paths.step_log)
        self.launch = Launch(host, record, claim, self.heartbeat, self.launchers, self._pause)
        self.turns = Turns(self.heartbeat, [*map(self.launch.tasks, range(len(self.job.parts)))])
        self.unsaved = Unsaved(record, claim.attempt)
        # The tasks whose launcher has exited.
        self.stranded: set[int] = set()
        self.lost: dict[int, TaskState] = {}
        self.findings = Findings()
        self.ordered_at = machine.monotonic()
        self.failing_since: float | None = None
        self.stopped_at: datetime | None = None
        self.ended_at: datetime | None = None
        # The time of the signal about which the scheduler has been asked.
        self.doubted: float | None = None
        self.owes_standbys = bool(self.resilience.preload)

    def run(
        self, commands: Sequence[PartCommand], preparation: Preparation, preload: Preload
    ) -> SupervisorReport:
        try:
            self.launch.start(commands, preparation)
        except NotPreparedError as error:
            summary = self._not_started(error.node, error.message, error.signs)
            if self.machine.terminated_at:
                summary = summary.model_copy(update={"tasks": (), "terminated": True})
        except (OSError, DunscaithError) as error:
            message = f"the tasks cannot be launched: {error}"
            summary = self._not_started(self.claim.supervisor_node, message)
        else:
            while not self._is_over():
                self._listen()
                self._steer()
                self._stand_by(preload)
            self._note_late_finisher()
            summary = self._summary()
            self._look_for_a_save()
        self._dismiss()
        self._close()
        printed, _ = self.adapter.read_step_log(self.launchers.output())
        return summary.model_copy(update={"signs": (*summary.signs, *printed)})

    def linger(self) -> None:
        """Tasks that are still saving keep their supervisor until the scheduler kills both."""
        while self.launchers.alive:
            self._listen()
            self._take_turns()
            self.unsaved.look_again()
            if len(self.heartbeat.reports) == self.count:
                self._dismiss()

    def _not_started(self, node: str, message: str, signs: Iterable[Sign] = ()) -> SupervisorReport:
        report = TaskReport(task=0, node=node, outcome=Outcome.NOT_STARTED, message=message)
        return SupervisorReport(at=self._now(), tasks=(report,), tasks_dead=True, signs=(*signs,))

    def _look_for_a_save(self) -> None:
        heartbeat = self.heartbeat
        times = (self.stopped_at, *(each.signalled_at for each in heartbeat.reports.values()))
        if heartbeat.masters and heartbeat.signalled and self.stopped_at:
            self.unsaved.look(min(filter(None, times)), self._now())

    def _begin(self) -> None:
        heartbeat, launch = self.heartbeat, self.launch
        firsts = [heartbeat.members[launch.tasks(part)[0]] for part in range(len(self.job.parts))]
        heartbeat.masters = [(launch.master_address(first), first.port) for first in firsts]
        launch.name_pods()
        if self.readiness:
            self.readiness.start(firsts[0].node, launch.address(firsts[0]), firsts[0].server_port)
        self._give(Order.RUN)

    def _stand_by(self, preload: Preload) -> None:
        heartbeat, age = self.heartbeat, self.machine.monotonic() - self.ordered_at
        if self.owes_standbys and heartbeat.order is Order.RUN and age > HEAD_START:
            self.owes_standbys = False
            preload.start(self.claim, self.launch.parts, heartbeat.masters)

    def _listen(self) -> None:
        """Answer beats until there is news, or for a tick at most."""
        heartbeat, machine = self.heartbeat, self.machine
        due = self.warning.due() if heartbeat.order < Order.STOP else None
        ahead = due - machine.time() if due else TICK
        until = machine.monotonic() + (min(TICK, ahead) if ahead > 0 else TICK)
        heartbeat.news = False
        while True:
            rung = machine.wait(heartbeat.socket, until - machine.monotonic())
            if (pause := machine.monotonic() - until) > self.timeout / 4:
                heartbeat.excuse(pause)
            heartbeat.listen()
            if heartbeat.news or rung or machine.monotonic() >= until:
                return

    def _pause(self, seconds: float) -> bool:
        """False if the scheduler is ending the job, or someone else has ended the attempt."""
        until = self.machine.monotonic() + seconds
        while self.machine.monotonic() < until and not self.machine.terminated_at:
            self._listen()
        return not (self.machine.terminated_at or self.watch.end)

    def _steer(self) -> None:
        heartbeat, watch, now = self.heartbeat, self.watch, self.machine.monotonic()
        heartbeat.signals_every_process = watch.signals_every_process
        self._note_failures(now)
        # First, so that a task which dies of the stop does not cost the others their save.
        if heartbeat.signalled and heartbeat.order < Order.STOP:
            if not watch.signs:
                watch.ask_scheduler()
            self._give(Order.STOP)
        if self._must_kill(now):
            self._give(Order.KILL)
        elif heartbeat.order is Order.WAIT and len(heartbeat.ready) == self.count:
            self._begin()
        self._note_finisher()
        if watch.signs != self.findings.signs:
            self._find(signs=watch.signs)
        # Some sites begin a preemption's grace with the notice alone.
        preempted = any(sign.cause is Cause.PREEMPTED for sign in watch.signs)
        if self.machine.terminated_at or watch.end or self.findings.finisher or preempted:
            self._give(Order.STOP)
        if heartbeat.order < Order.STOP and self.machine.has_notice:
            self.warning.follow(self.machine.time())
        if heartbeat.order < Order.STOP and self._must_warn():
            self._find(warned_at=self._now(), grace=self.grace.length)
            self._give(Order.STOP)
        if heartbeat.order < Order.STOP and watch.interrupted:
            self._find(interrupted_at=self._now())
            self._give(Order.KILL if heartbeat.order is Order.WAIT else Order.STOP)
        self._take_turns()
        self._note_stall(now)
        if self.machine.terminated_at and self.record.author.role == SUCCESSOR:
            self._outlast_grace()

    def _must_warn(self) -> bool:
        """Hold back a warning that only a rule implies from a command that would not save.

        Such a command may yet finish before the limit.
        """
        now, grace, turns = self.machine.time(), self.grace, self.turns
        if not is_asked_for(self.job.policy):
            self.heartbeat.ask_kinds(self.warning.is_near(now))
            if not (self.heartbeat.asks_kinds and turns.could_save(grace.was_cut_short)):
                return False
            if grace.was_wasted and not turns.uses_callbacks:
                return False
        return self.warning.has_come(now)

    def _take_turns(self) -> None:
        if self.heartbeat.order is not Order.STOP:
            return
        machine, deadline, now = self.machine, self.watch.deadline, self.machine.monotonic()
        waited = now - self.ordered_at
        if machine.terminated_at:
            left = machine.terminated_at + self.job.kill_wait - now
        elif self.watch.end or self.findings.finisher:
            left = self.job.kill_wait - waited
        elif deadline and (self.findings.warned_at or self.watch.signs):
            left = deadline + self.job.kill_wait - machine.time()
        else:
            left = self._time_to_save() - waited
        self.turns.advance(now, waited, left)

    def _time_to_save(self) -> float:
        """Return the seconds for a stop that no end of the allocation follows."""
        seconds = self.grace.length.total_seconds() if self.grace.length else 0
        return seconds if self.resilience.grace else max(seconds, SHORTEST_STOP)

    def _outlast_grace(self) -> None:
        """Unlike a batch script, a successor is signalled when a preemption's grace begins too."""
        if self.doubted != self.machine.terminated_at:
            self.doubted = self.machine.terminated_at
            self.watch.ask_scheduler()
        elif self.watch.runs_on:
            self.machine.terminated_at = None

    def _note_failures(self, now: float) -> None:
        heartbeat, filed = self.heartbeat, self.watch.reports.values()
        self.watch.quiet = heartbeat.quiet(self.launchers.started_at)
        # A shim that cannot be heard may still write. What killed its task decides who is lost.
        for report in (each for each in filed if each.is_own_doing(self.leased)):
            heartbeat.take_report(report)
        reports = (*heartbeat.reports.values(), *filed)
        unwell = any(each.outcome is not Outcome.EXITED_ZERO for each in reports)
        if self.failing_since is None and (heartbeat.failures or unwell):
            self.failing_since = now
        # Without a lease, silence alone ends nothing: the network may be back in a minute.
        silent = heartbeat.silent() if self.leased or self.failing_since is not None else {}
        if silent.keys() - self.lost.keys():
            self.lost |= silent
            self._find(lost=_nodes(self.lost.values()))

    def _note_finisher(self) -> None:
        """A role that has exited 0 and created the done file ends those that only serve it."""
        if self.heartbeat.order is not Order.RUN or len(self.heartbeat.reports) == self.count:
            return
        for role in self._clean_roles():
            self.watch.ask_if_done(role)
            if self.watch.done.get(role):
                self._find(finisher=role)

    def _note_late_finisher(self) -> None:
        """Notice a role that finished during a stop, of which its servers then died."""
        if self.job.roles and self.stopped_at and not self.findings.finisher:
            with suppress(OSError):
                names = self.record.listing(self.paths.directory)
                for role in self._clean_roles():
                    if self.paths.done_file(role).name in names:
                        self._find(finisher=role)

    def _clean_roles(self) -> list[str]:
        """List the roles whose tasks have all exited 0."""
        reports, roles = self.heartbeat.reports, enumerate(self.job.roles)
        clean = {task for task, report in reports.items() if report.outcome is Outcome.EXITED_ZERO}
        return [part.role for at, part in roles if clean.issuperset(self.launch.tasks(at))]

    def _note_stall(self, now: float) -> None:
        heartbeat, stall_after = self.heartbeat, self.resilience.stall_after
        limit = stall_after.total_seconds() if stall_after else None
        if heartbeat.order is Order.RUN and limit and self._is_idle(now, limit):
            self.ended_at = self._now()
            self._find(stalled=True)
            self._give(Order.DUMP)
        elif heartbeat.order is Order.RUN and self.readiness and self.readiness.is_hung:
            self.ended_at = self._now()
            self._find(hung=True)
            self._give(Order.DUMP)
        elif heartbeat.order is Order.WAIT:
            shortened = max(limit or LAUNCH_LIMIT, SHORTEST_LAUNCH_LIMIT)
            overdue = now - heartbeat.output_at > LAUNCH_LIMIT
            if overdue or (shortened < LAUNCH_LIMIT and self._is_idle(now, shortened)):
                late = (
                    each for task, each in heartbeat.members.items() if task not in heartbeat.ready
                )
                self._find(stalled=not overdue, unheard=self._unheard(), unready=_nodes(late))
                self._give(Order.KILL)

    def _is_idle(self, now: float, limit: float) -> bool:
        """Nothing was printed for this long, and not because the root could take no output."""
        watch, output_at = self.watch, self.heartbeat.output_at
        watch.probing = now - output_at > limit / 2
        since = max(output_at, watch.sick_at)
        return now - since > limit and watch.well_at > since + limit / 2

    def _must_kill(self, now: float) -> bool:
        heartbeat, end, waited = self.heartbeat, self.watch.end, now - self.ordered_at
        if self.lost or (end and end.ending.cause is not Cause.CANCELLED):
            return True
        if self.readiness and self.readiness.problem:
            return True
        if self.stranded and heartbeat.order < Order.STOP:
            return True
        if heartbeat.order is Order.DUMP:
            done = heartbeat.dumped | heartbeat.reports.keys()
            return len(done) == self.count or waited > DUMP_LIMIT
        if heartbeat.order is Order.STOP:
            if end or self.findings.finisher:
                return waited > self.job.kill_wait
            if self.turns.ignored_since and now - self.turns.ignored_since > self.job.kill_wait:
                return True
            # The others may be saving. If no end of the allocation is coming, set one.
            ending = self.findings.warned_at or self.watch.signs or self.machine.terminated_at
            troubled = self.failing_since is not None or bool(heartbeat.lingering)
            overdue = not ending and waited > self._time_to_save()
            return overdue and (troubled or self.watch.interrupted)
        if self.failing_since is None:
            return False
        echoes = [failure.follows_peer for failure in heartbeat.failures.values()]
        return not (echoes and all(echoes)) or now - self.failing_since > PEER_FAILURE_WAIT

    def _find(self, **findings: object) -> None:
        self.findings = self.findings.model_copy(update=findings)
        self.watch.keep(self.findings)

    def _give(self, order: Order) -> None:
        if order > self.heartbeat.order:
            self.ordered_at = self.machine.monotonic()
            if order is Order.STOP:
                self.stopped_at = self._now()
            if order is Order.KILL:
                self.ended_at = self.ended_at or self._now()
            self.heartbeat.give(order)

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self.machine.time(), UTC)

    def _is_over(self) -> bool:
        self.stranded = self.launch.stranded()
        heartbeat, now = self.heartbeat, self.machine.monotonic()
        terminated = self.machine.terminated_at
        if terminated and now - terminated > self.job.kill_wait - DECISION_TIME:
            return True
        if len(self.stranded) == self.count:
            heartbeat.listen()
            return True
        if heartbeat.order < Order.KILL:
            return len(heartbeat.reports) == self.count
        if now - self.ordered_at > KILL_LIMIT:
            return True
        # A shim that has not been heard has not been told to run, and now never will be.
        awaited = heartbeat.members.keys() - heartbeat.reports.keys() - self.lost.keys()
        return not awaited - self.stranded and (not self.leased or self._leases_have_ended())

    def _leases_have_ended(self) -> bool:
        oldest = self.machine.monotonic() - lease(self.job.policy).total_seconds()
        unreported = (m for task, m in self.lost.items() if task not in self.heartbeat.reports)
        return all(member.heard_at < oldest for member in unreported)

    def _unheard(self) -> tuple[str, ...]:
        heard = Counter(member.node for member in self.heartbeat.members.values())
        return tuple(Counter(self.claim.nodes * self.job.tasks_per_node) - heard)

    def _summary(self) -> SupervisorReport:
        heartbeat, reports = self.heartbeat, self.heartbeat.reports
        alive = heartbeat.members.keys() - reports.keys()
        if self.leased and self._leases_have_ended():
            alive -= self.lost.keys()
        # A shim that has said why it never started was not lost.
        refused = {task for task, each in reports.items() if each.outcome is Outcome.NOT_STARTED}
        lost = _nodes(member for task, member in self.lost.items() if task not in refused)
        final = {"lost": lost, "unheard": self._unheard(), "signs": self.watch.signs}
        if self.findings.unheard:  # they were too late
            del final["unheard"]
        return SupervisorReport(
            **dict(self.findings) | final,
            at=self.ended_at or self._now(),
            tasks=tuple(
                map(self.readiness.judge, reports.values()) if self.readiness else reports.values()
            ),
            tasks_dead=not (heartbeat.masters and alive),
            terminated=self.machine.terminated_at is not None,
        )

    def _dismiss(self) -> None:
        """Let the shims go. A launcher that has lost a node would wait for it for minutes."""
        launchers, machine = self.launchers, self.machine
        complete = len(self.heartbeat.reports) == self.count
        if machine.terminated_at and not complete:
            return
        self._give(Order.LEAVE)
        limit = machine.monotonic() + (LAUNCHER_LIMIT if complete else 0)
        # With roles those are left to give up by themselves: see `kill_launcher`.
        if not (complete or self.heartbeat.masters or self.job.roles):
            launchers.terminate()  # ends the tasks that are still on their way
            limit += 1
        if machine.terminated_at:
            limit = min(limit, machine.terminated_at + self.job.kill_wait - DECISION_TIME)
        while launchers.alive and machine.monotonic() < limit:
            self._listen()
        launchers.kill(bool(self.job.roles))

    def _close(self) -> None:
        self.watch.close()
        if self.readiness:
            self.readiness.close()
        # `exec` reads the config too, and under debug comes after the end.
        for part in range(0 if self.job.debug else len(self.job.parts)):
            self.record.disk.discard(self.record.paths.task_config(self.claim.attempt, part))
        if self.resilience.preload:
            with suppress(OSError):
                self.record.disk.remove_tree(self.record.paths.preload)
        if not self.launchers.alive:
            self.heartbeat.socket.close()


def _nodes(members: Iterable[TaskState]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(member.node for member in members))
