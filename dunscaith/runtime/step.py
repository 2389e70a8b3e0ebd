"""Runs one attempt's tasks, from their launch to the report of their end."""

import os
import select
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.policy.evidence import Outcome, SupervisorReport, TaskReport
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.runtime.claim import LEASE_MARGIN
from dunscaith.runtime.heartbeat import Heartbeat, Member
from dunscaith.runtime.launchers import Launch, Launchers
from dunscaith.runtime.readiness import Readiness
from dunscaith.runtime.shim import Order
from dunscaith.runtime.signals import Signals
from dunscaith.runtime.task_config import write_hosts, write_task_config
from dunscaith.runtime.watch import Watch
from dunscaith.spec.extensions import DEFAULT_GRACE
from dunscaith.spec.words import Cause

# All in seconds.
TICK = 0.5
# For every shim to be heard. A site's prolog can take minutes.
LAUNCH_LIMIT = 600
LAUNCH_PAUSES = (1, 2, 4, 8, 15, 30, 30, 30)
# For the first failure to show, once tasks have begun to fail for the loss of a peer.
PEER_FAILURE_WAIT = 3
DUMP_LIMIT = 20
KILL_LIMIT = 120
# For the launcher to exit, and to say what the kernel killed for memory.
LAUNCHER_LIMIT = 10
# Kept from the scheduler's wait before it kills, to decide and to queue the successor.
DECISION_TIME = 3
# Before the warning, to learn of a limit that has been extended.
ASK_AHEAD = 2


class Step:
    def __init__(self, host: Host, record: Record, claim: Claimed, signals: Signals) -> None:
        self.host, self.record, self.claim, self.signals = host, record, claim, signals
        self.job, self.resilience = record.job, record.job.resilience
        self.timeout = self.resilience.node_timeout.total_seconds()
        self.heartbeat = Heartbeat(self.timeout)
        self.watch = Watch(host, record.id, claim, signals.ring)
        server = self.job.server
        self.readiness = Readiness(record, server, claim, signals.ring) if server else None
        self.paths = record.paths.attempt(claim.attempt)
        self.launchers = Launchers(self.paths.step_log)
        # The tasks whose launcher has exited.
        self.stranded: set[int] = set()
        self.launch_pauses = list(LAUNCH_PAUSES)
        self.began = time.time()
        self.ordered_at = time.monotonic()
        self.failing_since: float | None = None
        self.ended_at: datetime | None = None
        self.warned_at: datetime | None = None
        self.stalled = False
        self.finisher = ""
        self.finished_roles: set[str] = set()
        self.lost: dict[int, Member] = {}

    def run(self, launches: Sequence[Launch]) -> SupervisorReport:
        try:
            self._launch(launches)
        except (OSError, DunscaithError) as error:
            node, message = self.claim.supervisor_node, f"the tasks cannot be launched: {error}"
            report = TaskReport(task=0, node=node, outcome=Outcome.NOT_STARTED, message=message)
            summary = SupervisorReport(at=_now(), tasks=(report,), tasks_dead=True)
        else:
            while not self._is_over():
                self._listen()
                self._steer()
            summary = self._summary()
        self._dismiss()
        self.watch.close()
        if self.readiness:
            self.readiness.close()
        # A visitor reads the orders too, and under debug comes after the end.
        for part in range(0 if self.job.debug else len(launches)):
            self.record.disk.remove(self.record.paths.task_config(self.claim.attempt, part))
        if not self.launchers.alive:
            self.heartbeat.socket.close()
        return summary

    def linger(self) -> None:
        """Tasks that are still saving keep their supervisor until the scheduler kills both."""
        while self.launchers.alive:
            self._listen()
            if len(self.heartbeat.reports) == self.job.task_count:
                self._dismiss()

    def _launch(self, launches: Sequence[Launch]) -> None:
        adapter, claim, terms = self.host.adapter(self.job.adapter), self.claim, []
        self.record.disk.make_directory(self.paths.directory)
        write_hosts(self.record, claim.attempt, ())
        for part, (launcher, command) in enumerate(launches):
            shim = write_task_config(self.host, self.record, claim, part, command, self.heartbeat)
            nodes = claim.nodes[self.job.span(part)]
            argv, environment = adapter.step(launcher, claim.attempt, nodes, os.environ)
            terms.append(([*argv, *shim], environment))
        self.launchers.start(terms)

    def _tasks(self, part: int) -> range:
        span, each = self.job.span(part), self.job.tasks_per_node
        return range(span.start * each, span.stop * each)

    def _note_exits(self) -> None:
        """A passing refusal has started nothing, so it is no failure of the attempt's."""
        parts = self.launchers.exited()
        tasks = {task for part in parts for task in self._tasks(part)}
        begun = self.heartbeat.order > Order.WAIT or tasks & self.heartbeat.members.keys()
        if parts and not begun and self.launch_pauses:
            with suppress(OSError):
                text = self.paths.step_log.read_text(errors="replace")
                if self.host.adapter(self.job.adapter).is_passing(text):
                    until = time.monotonic() + self.launch_pauses.pop(0)
                    while time.monotonic() < until and not self.signals.terminated_at:
                        self._listen()
                    self.launchers.restart(self.launchers.exited())
                    return
        self.stranded = tasks

    def _listen(self) -> None:
        """Answer beats until there is news, or for a tick at most."""
        heartbeat, bell, start = self.heartbeat, self.signals.bell, time.monotonic()
        due = self._warning_due()
        until = start + (min(TICK, max(due - time.time(), 0)) if due else TICK)
        heartbeat.news = False
        while True:
            left = max(until - time.monotonic(), 0)
            ready, _, _ = select.select([heartbeat.socket, bell], [], [], left)
            if (pause := time.monotonic() - until) > self.timeout / 4:
                heartbeat.excuse(pause)
            heartbeat.listen()
            if bell in ready:
                bell.recv(4096)
            if heartbeat.news or bell in ready or time.monotonic() >= until:
                return

    def _steer(self) -> None:
        heartbeat, now = self.heartbeat, time.monotonic()
        self._note_failures(now)
        if self._must_kill(now):
            self._give(Order.KILL)
        elif heartbeat.order is Order.WAIT and len(heartbeat.ready) == self.job.task_count:
            self._begin()
        self._note_finisher()
        if heartbeat.signalled and not self.watch.signs and heartbeat.order < Order.STOP:
            self.watch.ask_scheduler()
        if heartbeat.signalled or self.signals.terminated_at or self.watch.end or self.finisher:
            self._give(Order.STOP)
        self._warn_if_due()
        limit = self.resilience.stall_after
        if (
            limit
            and heartbeat.order is Order.RUN
            and now - heartbeat.output_at > limit.total_seconds()
        ):
            self.stalled, self.ended_at = True, _now()
            self._give(Order.DUMP)

    def _begin(self) -> None:
        heartbeat = self.heartbeat
        firsts = [heartbeat.members[self._tasks(part)[0]] for part in range(len(self.job.parts))]
        heartbeat.masters = [(self._master_address(first), first.port) for first in firsts]
        if self.job.roles:
            addresses = [self._address(member) for _, member in sorted(heartbeat.members.items())]
            with suppress(OSError):
                write_hosts(self.record, self.claim.attempt, addresses)
        if self.readiness:
            self.readiness.start(firsts[0].node, self._address(firsts[0]), firsts[0].server_port)
        self._give(Order.RUN)

    def _note_finisher(self) -> None:
        """A role that has exited 0 and created the done file ends those that only serve it."""
        reports = self.heartbeat.reports
        if self.heartbeat.order is not Order.RUN or len(reports) == self.job.task_count:
            return
        clean = {task for task, report in reports.items() if report.outcome is Outcome.EXITED_ZERO}
        for at, part in enumerate(self.job.roles):
            if part.role not in self.finished_roles and clean.issuperset(self._tasks(at)):
                self.finished_roles.add(part.role)
                if os.path.exists(self.paths.done_file(part.role)):
                    self.finisher = part.role

    def _note_failures(self, now: float) -> None:
        heartbeat = self.heartbeat
        unwell = any(each.outcome is not Outcome.EXITED_ZERO for each in heartbeat.reports.values())
        if self.failing_since is None and (heartbeat.failures or unwell):
            self.failing_since = now
        silent = heartbeat.silent()
        alone = len(silent) + len(heartbeat.reports) == self.job.task_count
        # Without a lease, silence alone ends nothing: the network may be back in a minute.
        if (
            self.job.policy.leased
            or self.failing_since is not None
            or (alone and heartbeat.reports)
        ):
            self.lost |= silent

    def _must_kill(self, now: float) -> bool:
        heartbeat, end, waited = self.heartbeat, self.watch.end, now - self.ordered_at
        if self.lost or (end and end.ending.cause is not Cause.CANCELLED):
            return True
        if (self.readiness and self.readiness.problem) or (
            self.stranded and heartbeat.order < Order.STOP
        ):
            return True
        if heartbeat.order is Order.DUMP:
            done = heartbeat.dumped | heartbeat.reports.keys()
            return len(done) == self.job.task_count or waited > DUMP_LIMIT
        if heartbeat.order is Order.STOP:
            if end or self.finisher:
                return waited > self.job.kill_wait
            # The others may be saving. If no end of the allocation is coming, set one.
            ending = self.warned_at or self.watch.signs or self.signals.terminated_at
            grace = (self.resilience.lead or DEFAULT_GRACE).total_seconds()
            return self.failing_since is not None and not ending and waited > grace
        if self.failing_since is None:
            return len(heartbeat.members) < self.job.task_count and waited > LAUNCH_LIMIT
        echoes = [failure.follows_peer for failure in heartbeat.failures.values()]
        return not (echoes and all(echoes)) or now - self.failing_since > PEER_FAILURE_WAIT

    def _give(self, order: Order) -> None:
        if order > self.heartbeat.order:
            self.ordered_at = time.monotonic()
            if order is Order.KILL:
                self.ended_at = self.ended_at or _now()
            self.heartbeat.give(order)

    def _warning_due(self) -> float | None:
        lead, deadline = self.resilience.lead, self.watch.deadline
        if lead is None or deadline is None or self.heartbeat.order >= Order.STOP:
            return None
        due = deadline - lead.total_seconds()
        # A partition's default limit can be shorter than the grace.
        return due if due > self.began else (self.began + deadline) / 2

    def _warn_if_due(self) -> None:
        due = self._warning_due()
        if due is None:
            return
        if time.time() >= due - ASK_AHEAD > self.watch.asked_at:
            self.watch.ask_scheduler()
        elif time.time() >= due:
            self.warned_at = _now()
            self._give(Order.STOP)

    def _master_address(self, first: Member) -> str:
        return self.job.host_name(first.node) if self.job.rendezvous_host else self._address(first)

    def _address(self, member: Member) -> str:
        """An address of its node that another node has been seen to reach."""
        if member.node != self.claim.supervisor_node:
            return str(member.address[0]).removeprefix("::ffff:")
        others = (each.via for each in self.heartbeat.members.values() if each.node != member.node)
        return next(others, member.via)

    def _is_over(self) -> bool:
        self._note_exits()
        heartbeat, now = self.heartbeat, time.monotonic()
        terminated = self.signals.terminated_at
        if terminated and now - terminated > self.job.kill_wait - DECISION_TIME:
            return True
        if len(self.stranded) == self.job.task_count:
            heartbeat.listen()
            return True
        if heartbeat.order is Order.KILL and now - self.ordered_at > KILL_LIMIT:
            return True
        awaited = (
            heartbeat.members.keys() - heartbeat.reports.keys() - self.lost.keys() - self.stranded
        )
        if heartbeat.order < Order.KILL:
            return len(heartbeat.reports) == self.job.task_count
        # A shim that has not been heard has not been told to run, and now never will be.
        return not awaited and (not self.job.policy.leased or self._leases_have_ended())

    def _leases_have_ended(self) -> bool:
        margin = self.timeout + LEASE_MARGIN.total_seconds()
        unreported = (m for task, m in self.lost.items() if task not in self.heartbeat.reports)
        return all(time.monotonic() > member.heard_at + margin for member in unreported)

    def _summary(self) -> SupervisorReport:
        heartbeat = self.heartbeat
        alive = heartbeat.members.keys() - heartbeat.reports.keys()
        if self.job.policy.leased and self._leases_have_ended():
            alive -= self.lost.keys()
        heard = Counter(member.node for member in heartbeat.members.values())
        unheard = Counter(self.claim.nodes * self.job.tasks_per_node) - heard
        reports = heartbeat.reports.values()
        return SupervisorReport(
            at=self.ended_at or _now(),
            tasks=tuple(map(self.readiness.judge, reports) if self.readiness else reports),
            lost=tuple(dict.fromkeys(member.node for member in self.lost.values())),
            tasks_dead=not (heartbeat.masters and alive),
            unheard=tuple(unheard),
            stalled=self.stalled,
            finisher=self.finisher,
            warned_at=self.warned_at,
            terminated=self.signals.terminated_at is not None,
            signs=self.watch.signs,
        )

    def _dismiss(self) -> None:
        """Let the shims go. A launcher that has lost a node would wait for it for minutes."""
        launchers, terminated = self.launchers, self.signals.terminated_at
        complete = len(self.heartbeat.reports) == self.job.task_count
        if terminated and not complete:
            return
        self._give(Order.LEAVE)
        limit = time.monotonic() + (LAUNCHER_LIMIT if complete else 0)
        if not complete and not self.heartbeat.masters:
            launchers.terminate()  # ends the tasks that are still on their way
            limit += 1
        if terminated:
            limit = min(limit, terminated + self.job.kill_wait - DECISION_TIME)
        while launchers.alive and time.monotonic() < limit:
            self._listen()
        launchers.kill()


def _now() -> datetime:
    return datetime.now(UTC)
