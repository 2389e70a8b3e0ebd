"""What the script's shim and the monitors do differently from the shim of any other task."""

from __future__ import annotations

import math

from dunscaith.node.failure import root_cause
from dunscaith.node.protocol import BEATS_PER_TIMEOUT, Order, Signal
from dunscaith.node.task import Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.batch.monitor import Monitor
    from dunscaith.node.batch.script import ScriptProgram
    from dunscaith.node.protocol import Json

# Seconds between looks for the script's report, and for the supervisor's first answer.
SCRIPT_INTERVAL, ANSWER_INTERVAL = 1, 0.02


class BatchTask(Task):
    """A task that passes on the signals which the supervisor lists in its answers."""

    program: ScriptProgram | Monitor
    _signals_seen = 0

    def read_answer(self, answer: Json) -> None:
        super().read_answer(answer)
        for number, kind in answer["signals"][self._signals_seen :]:
            self._signals_seen += 1
            if not self.running:
                continue
            if kind != Signal.FORWARDED:
                self.warned_at = self.warned_at or self._now()
            if (kind == Signal.STEPS_WARNING) == isinstance(self, MonitorTask):
                self.program.deliver(number)


class ScriptTask(BatchTask):
    program: ScriptProgram

    def forward(self, number: int) -> None:
        """Do nothing. A scheduler that signals this shim has signalled the script too."""

    def _read_failure(self, rank: int, code: int, log: str) -> Json:
        # It counts from the script's exit, since the script may have meant to outlive it.
        if failure := self.program.step_failure():
            return failure | {"at": self._now()}
        is_script = root_cause(code, self.program.tail(log)) is None
        return super()._read_failure(rank, code, log) | {"isScript": is_script}


class MonitorTask(BatchTask):
    program: Monitor
    _answered_at = -math.inf
    # When its lease ran out, and it began to kill the node's steps.
    _expired_at: str | None = None

    def run(self) -> None:
        self.program.on_failure = self._count_failure
        # The script starts once all are ready, and no step may run on a node that has no lease.
        while self._answered_at == -math.inf and not self._ordered.wait(ANSWER_INTERVAL):
            pass
        self.machine.background(self._follow_script)
        super().run()

    def read_answer(self, answer: Json) -> None:
        self._answered_at = self.machine.monotonic()
        super().read_answer(answer)
        self.program.release_failed(answer["released"])

    def _count_failure(self) -> None:
        self.failed_tasks = len(self.program.failed)
        self.machine.wake_up()

    def obey(self, order: Order) -> None:
        if self.expired:
            self._expired_at = self._expired_at or self._now()
        super().obey(order)

    def _await_order(self) -> bool:
        """Go ahead at once, since the script's steps may come before the order to run does."""
        return self.order <= Order.RUN and not self.stopping

    def _follow_script(self) -> None:
        """Learn of the script's end from its report, if the supervisor is not there to tell."""
        beat = self.config["timeout"] / BEATS_PER_TIMEOUT
        while self.order < Order.KILL:
            self.machine.sleep(SCRIPT_INTERVAL)
            is_unanswered = self.machine.monotonic() - self._answered_at > 2 * beat
            if is_unanswered and not self.program.hooks.is_rescuing:
                self.program.release_failed(self.failed_tasks)
            if self.running and is_unanswered and self.program.has_script_reported():
                self.obey(Order.KILL)
                self.machine.wake_up()

    def stop(self) -> None:
        self.program.shield()
        super().stop()

    def _signal_workers(self, workers: list[int], search: bool) -> None:
        super()._signal_workers(workers, search)
        self.program.release()

    def _await_late_signal(self, code: int) -> None:
        """Do nothing, since it is the supervisor's order that has ended the wait."""

    def _outcome(self, code: int) -> str:
        """Leave failures to the script, but never pass for clean after a kill of its own."""
        self.exited_at = self._expired_at
        return "killed" if self.expired or self.contact_error else "exited-zero"
