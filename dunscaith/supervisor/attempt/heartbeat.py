"""The supervisor's side of the heartbeat.

Each shim sends its whole state over UDP, ten times in each nodeTimeout and at once on a change.
Each such beat is answered with the whole of the current order, so a lost datagram only costs time.
"""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import FiniteFloat, ValidationError

from dunscaith.adapter import Adapter
from dunscaith.node.protocol import BEATS_PER_TIMEOUT, SLACK, Order, Signal, is_sealed, seal
from dunscaith.node.stop_sequence import Kind
from dunscaith.policy.evidence import Failure, TaskReport
from dunscaith.policy.fact import Fact
from dunscaith.policy.hangs import Pulse, Pulses
from dunscaith.policy.training import Counts, OptionalCounts
from dunscaith.policy.usage import Sample
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.supervisor.machine import BatchMachine

# The number of shims that try to take over: enough for one to succeed, without a crowd.
MOST_HEIRS = 3


class Beat(Fact):
    """One datagram from a shim."""

    task: int
    node: str
    sent: FiniteFloat
    # The seconds that are left of the shim's lease.
    lease: FiniteFloat
    # The supervisor's clock in the latest answer that the shim has had.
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
    counts: OptionalCounts = None
    pulses: Pulses = ()
    usage: Sample | None = None
    # The last request for a rescue that its ranks have answered.
    rescued: int = 0
    # How many tasks of a script's steps have failed on its node.
    failed_tasks: int = 0
    failure: Failure | None
    report: TaskReport | None


@dataclass
class Shim:
    """What the supervisor knows of one task's shim."""

    node: str
    # The time of the latest answer that the shim is known to have had, or else of its first beat.
    # An heir's lease began no earlier than this.
    answered_at: float
    address: Any = None
    # The shim's own clock at its latest beat. An answer renews its lease from that time.
    sent: float = -math.inf
    heard_at: float = 0
    expires_at: float = 0
    # The address at which the shim reaches the supervisor, and the free ports that it has found.
    via: str = ""
    port: int = 0
    server_port: int = 0
    output: int = 0
    # The kinds of its programs, if it has said, and the last kind that may get the stop signal.
    kinds: tuple[Kind, ...] | None = None
    turn: int | None = None
    counts: Counts | None = None
    pulses: tuple[Pulse, ...] = ()
    usage: Sample | None = None
    # As in `Beat`, and how many of those failed tasks may exit.
    rescued: int = 0
    failed_tasks: int = 0
    released: int = 0


def nodes_of(shims: Iterable[Shim]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(shim.node for shim in shims))


def choose_heirs(adapter: Adapter, job: ResolvedJob, claim: Claimed) -> list[int]:
    """Choose the tasks whose shims start a successor when they lose the supervisor."""
    if not (job.policy.takes_over and adapter.survives_first_node):
        return []
    others = [index for index, node in enumerate(claim.nodes) if node != claim.supervisor_node]
    return [index * job.tasks_per_node for index in others[:MOST_HEIRS]]


class Heartbeat:
    """Receives and answers the beats of one attempt. Its sets and dicts hold task numbers."""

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
        self.shims: dict[int, Shim] = {}
        self.ready: set[int] = set()
        self.signalled: set[int] = set()
        self.dumped: set[int] = set()
        self.lingering: set[int] = set()
        self.failures: dict[int, Failure] = {}
        self.reports: dict[int, TaskReport] = {}
        # The steps and seconds of the lowest rank.
        self.counts = Counts()
        # The number of the latest request for a rescue.
        self.rescue = 0
        # Set when a beat changes more than the time or the count of output. The caller clears it.
        self.has_news = False
        self.asks_kinds = self.signals_every_process = self.spares_script = False
        # Every signal that a batch job is to have had so far.
        self._signals: list[tuple[int, Signal]] = []
        # When a task last printed or made other progress.
        self.output_at = self._machine.monotonic()
        # The tasks that have not been heard since the supervisor was itself paused.
        self._unconfirmed: set[int] = set()

    @property
    def all_reported(self) -> bool:
        return len(self.reports) == len(self._tasks)

    def final_counts(self) -> Counts:
        """Return the counts, with the steps that others saw after the lowest rank was lost."""
        counts = self.counts
        if self.rescue or self.failures or not self.all_reported:
            for each in filter(None, (shim.counts for shim in self.shims.values())):
                counts = counts.continued(each)
        return counts

    def unreported(self) -> dict[int, Shim]:
        """Return the shims that have been heard, and have not reported their task's end."""
        return {task: shim for task, shim in self.shims.items() if task not in self.reports}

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
        """Keep a task's first report of its end, whether that came in a beat or from its file."""
        if report.task not in self.reports:
            self.reports[report.task] = report.model_copy(update={"counts": None})
            self.counts, self.has_news = self.counts.merged(report.counts or Counts()), True
        if report.failure:
            self.failures.setdefault(report.task, report.failure)

    def give(self, order: Order) -> None:
        """Send every shim an order, unless they already have that order or a later one."""
        if order > self.order:
            self.order = order
            self.reset_idle_timer()
            for shim in self.shims.values():
                self._answer(shim)

    def ask_kinds(self, asks: bool) -> None:
        """Start or stop asking the shims what their programs would do with the stop signal."""
        if asks != self.asks_kinds:
            self.asks_kinds = asks
            for shim in self.shims.values():
                self._answer(shim)

    def send_signal(self, number: int, reason: Signal) -> None:
        self._signals.append((number, reason))
        for shim in self.shims.values():
            self._answer(shim)

    def give_turn(self, shim: Shim, turn: int) -> None:
        """Tell a shim that its programs up to the `Kind` `turn` may get the stop signal."""
        if turn != shim.turn:
            shim.turn = turn
            self._answer(shim)

    def ask_for_rescue(self) -> None:
        self.rescue += 1
        for shim in self.shims.values():
            self._answer(shim)

    def release(self, shim: Shim, count: int) -> None:
        """Let the first `count` failed tasks on a monitor's node exit."""
        if count > shim.released:
            shim.released = count
            self._answer(shim)

    def reset_idle_timer(self) -> None:
        self.output_at = self._machine.monotonic()

    def timed_out_shims(self) -> dict[int, Shim]:
        """Return the shims whose lease has run out before they reported."""
        now = self._machine.monotonic()
        return {task: shim for task, shim in self.unreported().items() if shim.expires_at < now}

    def quiet_tasks(self, launched_at: float) -> set[int]:
        """Return the tasks that have missed two beats and have not reported."""
        limit = self._machine.monotonic() - 2.5 * self._timeout / BEATS_PER_TIMEOUT
        heard = {task for task, shim in self.shims.items() if shim.heard_at > limit}
        return set(self._tasks) - heard - self.reports.keys() if launched_at < limit else set()

    def discount_pause(self, seconds: float) -> None:
        """Extend the timeouts by the time that the supervisor was paused, as in a suspended job."""
        self.output_at += seconds
        self._unconfirmed = set(self.unreported())
        for shim in self.shims.values():
            shim.expires_at += seconds

    def _hear(self, beat: Beat, address: Any) -> None:
        task, now = beat.task, self._machine.monotonic()
        if task not in self._tasks or (beat.report and beat.report.task != task):
            return
        if task not in self.shims:
            self.shims[task], self.output_at = Shim(beat.node, now), now
        shim = self.shims[task]
        if beat.sent >= shim.sent:
            self._update(shim, beat, address, now)
        self._answer(shim)

    def _update(self, shim: Shim, beat: Beat, address: Any, now: float) -> None:
        shim.address, shim.sent, shim.heard_at = address, beat.sent, now
        shim.answered_at = max(shim.answered_at, min(beat.echo or 0, now))
        shim.via, shim.port, shim.server_port = beat.via, beat.port, beat.server_port
        # A shim that gets no answers expires here when its own lease does.
        shim.expires_at = now + (beat.lease if beat.lease < self._timeout / 2 else self._timeout)
        self._unconfirmed.discard(beat.task)
        if beat.kinds != shim.kinds:
            shim.kinds, self.has_news = beat.kinds, True
        if (beat.rescued, beat.failed_tasks) != (shim.rescued, shim.failed_tasks):
            shim.rescued, shim.failed_tasks, self.has_news = beat.rescued, beat.failed_tasks, True
        shim.pulses, shim.usage = beat.pulses, beat.usage
        if beat.counts:
            shim.counts, self.counts = beat.counts, self.counts.merged(beat.counts)
        if beat.output != shim.output:
            shim.output, self.output_at = beat.output, now
        flags = (
            (beat.ready, self.ready),
            (beat.signalled, self.signalled),
            (beat.dumped, self.dumped),
            (beat.lingering, self.lingering),
        )
        for flag, tasks in flags:
            if flag and beat.task not in tasks:
                tasks.add(beat.task)
                self.has_news = True
        if beat.failure and beat.task not in self.failures:
            self.failures[beat.task], self.has_news = beat.failure, True
        if beat.report:
            self.take_report(beat.report)

    def _answer(self, shim: Shim) -> None:
        answer = {
            "order": self.order,
            "sent": shim.sent,
            "now": self._machine.time(),
            "masters": self.masters,
            # While this is true, a shim that has frozen its task after a pause keeps it frozen.
            "doubt": bool(self._unconfirmed),
            "asksKinds": self.asks_kinds,
            "signalsEveryProcess": self.signals_every_process,
            "turn": shim.turn,
            "sparesScript": self.spares_script,
            "signals": self._signals,
            "rescue": self.rescue,
            "released": shim.released,
        }
        with suppress(OSError):
            self.socket.sendto(seal(self.secret, answer | self._lease_bound()), shim.address)

    def _lease_bound(self) -> dict[str, float]:
        """Return the fields of an answer that cap a shim's lease, or {} if there are no heirs.

        `bound` is the seconds until SLACK after the first of the heirs' leases can end. So every
        task is dead soon after an heir has given the supervisor up. The shim sends `clock` back as
        `echo`.
        """
        if not self.heirs:
            return {}
        now, reports = self._machine.monotonic(), self.reports
        binding = (task for task in self.heirs if task not in reports or reports[task].binding)
        times = (self.shims[task].answered_at for task in binding if task in self.shims)
        return {"clock": now, "bound": min(times, default=now) + self._timeout + SLACK - now}
