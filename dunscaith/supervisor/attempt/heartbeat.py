"""The supervisor's side of the heartbeat.

Each shim sends its whole state over UDP, ten times in a node time-out and at once when it changes.
Each is answered with the whole of the current order. So a lost datagram only costs time.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import FiniteFloat, ValidationError

from dunscaith.node.protocol import BEATS_PER_TIMEOUT, SLACK, Order, is_sealed, seal
from dunscaith.node.stop_sequence import Kind
from dunscaith.policy.evidence import Failure, TaskReport
from dunscaith.policy.fact import Fact
from dunscaith.supervisor.machine import BatchMachine


class Beat(Fact):
    task: int
    node: str
    sent: FiniteFloat
    # The seconds that are left of it.
    lease: FiniteFloat
    # This process's clock in the latest answer that the shim has had.
    echo: FiniteFloat | None = None
    via: str
    port: int
    server_port: int
    output: int
    ready: bool
    signalled: bool
    dumped: bool
    lingering: bool = False
    kinds: tuple[Kind, ...] | None = None
    failure: Failure | None
    report: TaskReport | None


@dataclass
class TaskState:
    node: str
    # When it was last answered for certain, or else first heard. An heir's lease runs from later.
    answered_at: float
    address: Any = None
    # The shim's own clock at its latest beat. An answer renews its lease from that time.
    sent: float = -math.inf
    heard_at: float = 0
    expires_at: float = 0
    # Where it reaches the supervisor, and the ports that it has found free, if it needs any.
    via: str = ""
    port: int = 0
    server_port: int = 0
    output: int = 0
    # The kinds of its programs, if it has said, and the last kind that may get the stop signal.
    kinds: tuple[Kind, ...] | None = None
    turn: int | None = None


class Heartbeat:
    """The sets hold task numbers. `news` says that one of them has grown."""

    def __init__(
        self, machine: BatchMachine, tasks: int, timeout: float, heirs: Sequence[int] = ()
    ) -> None:
        self.heirs = heirs
        self._machine, self._tasks, self._timeout = machine, range(tasks), timeout
        self.socket = machine.listen()
        self.port: int = self.socket.getsockname()[1]
        self.secret = os.urandom(16).hex()
        self.order = Order.WAIT
        # Where each part's workers meet. Empty until the tasks are told to run.
        self.masters: list[tuple[str, int]] = []
        self.members: dict[int, TaskState] = {}
        self.ready: set[int] = set()
        self.signalled: set[int] = set()
        self.dumped: set[int] = set()
        self.lingering: set[int] = set()
        self.failures: dict[int, Failure] = {}
        self.reports: dict[int, TaskReport] = {}
        self.news = False
        self.asks_kinds = self.signals_every_process = False
        self.output_at = self._machine.monotonic()
        # Not heard from since this process was itself paused.
        self._doubted: set[int] = set()

    def listen(self) -> None:
        """Take in the beats that have arrived, and answer them."""
        for _ in range(4096):
            try:
                data, address = self.socket.recvfrom(65536)
            except OSError:
                return
            if is_sealed(self.secret, data):
                with suppress(ValidationError):
                    self._hear(Beat.model_validate_json(data), address)

    def take_report(self, report: TaskReport) -> None:
        """One that came in a beat, or by its file."""
        if report.task not in self.reports:
            self.reports[report.task], self.news = report, True
        if report.failure:
            self.failures.setdefault(report.task, report.failure)

    def give(self, order: Order) -> None:
        """Orders only ever go forward."""
        if order > self.order:
            self.order = order
            self.expect_output()
            for member in self.members.values():
                self._answer(member)

    def ask_kinds(self, asks: bool) -> None:
        """Have the shims say, or no longer, which kinds of program they run."""
        if asks != self.asks_kinds:
            self.asks_kinds = asks
            for member in self.members.values():
                self._answer(member)

    def give_turn(self, member: TaskState, turn: int) -> None:
        if turn != member.turn:
            member.turn = turn
            self._answer(member)

    def expect_output(self) -> None:
        """Silence counts from now."""
        self.output_at = self._machine.monotonic()

    def silent(self) -> dict[int, TaskState]:
        """Those whose lease has run out before they reported."""
        now = self._machine.monotonic()
        unreported = ((t, m) for t, m in self.members.items() if t not in self.reports)
        return {task: member for task, member in unreported if member.expires_at < now}

    def quiet(self, since: float) -> set[int]:
        """Those that have missed two beats and not reported. `since` is when they were launched."""
        limit = self._machine.monotonic() - 2.5 * self._timeout / BEATS_PER_TIMEOUT
        heard = {task for task, member in self.members.items() if member.heard_at > limit}
        return set(self._tasks) - heard - self.reports.keys() if since < limit else set()

    def excuse(self, seconds: float) -> None:
        """Silence proves nothing while this process was paused, as by a suspended job."""
        self.output_at += seconds
        self._doubted = set(self.members) - set(self.reports)
        for member in self.members.values():
            member.expires_at += seconds

    def _hear(self, beat: Beat, address: Any) -> None:
        task, now = beat.task, self._machine.monotonic()
        if task not in self._tasks or (beat.report and beat.report.task != task):
            return
        if task not in self.members:
            self.members[task], self.output_at = TaskState(beat.node, now), now
        member = self.members[task]
        if beat.sent >= member.sent:
            self._update(member, beat, address, now)
        self._answer(member)

    def _update(self, member: TaskState, beat: Beat, address: Any, now: float) -> None:
        member.address, member.sent, member.heard_at = address, beat.sent, now
        member.answered_at = max(member.answered_at, min(beat.echo or 0, now))
        member.via, member.port, member.server_port = beat.via, beat.port, beat.server_port
        # A shim that hears no answers is given up when it gives the supervisor up.
        member.expires_at = now + (beat.lease if beat.lease < self._timeout / 2 else self._timeout)
        self._doubted.discard(beat.task)
        if beat.kinds != member.kinds:
            member.kinds, self.news = beat.kinds, True
        if beat.output != member.output:
            member.output, self.output_at = beat.output, now
        flags = (
            (beat.ready, self.ready),
            (beat.signalled, self.signalled),
            (beat.dumped, self.dumped),
            (beat.lingering, self.lingering),
        )
        for flag, tasks in flags:
            if flag and beat.task not in tasks:
                tasks.add(beat.task)
                self.news = True
        if beat.failure and beat.task not in self.failures:
            self.failures[beat.task], self.news = beat.failure, True
        if beat.report:
            self.take_report(beat.report)

    def _answer(self, member: TaskState) -> None:
        answer = {
            "order": self.order,
            "sent": member.sent,
            "now": self._machine.time(),
            "masters": self.masters,
            "doubt": bool(self._doubted),
            "asksKinds": self.asks_kinds,
            "signalsEveryProcess": self.signals_every_process,
            "turn": member.turn,
        }
        with suppress(OSError):
            self.socket.sendto(seal(self.secret, answer | self._bound()), member.address)

    def _bound(self) -> dict[str, float]:
        """The seconds for which no heir can give this process up, and the slack."""
        if not self.heirs:
            return {}
        now, reports = self._machine.monotonic(), self.reports
        binding = (task for task in self.heirs if task not in reports or reports[task].binding)
        times = (self.members[task].answered_at for task in binding if task in self.members)
        return {"clock": now, "bound": min(times, default=now) + self._timeout + SLACK - now}
