"""The shim's side of the heartbeat, and its lease.

The shim sends its state to the supervisor by UDP, and each answer has the current order and renews
the lease. This runs in the main thread and never touches the shared file system, whose stalls must
not end training.

Where there are heirs, each answer also caps the lease at that of the heir who was answered longest
ago. So once an heir has given the supervisor up, every task is about to be dead, even one that the
supervisor still answers, and a successor need not wait for a second lease.
"""

from __future__ import annotations

import json
import math
import signal
from contextlib import suppress

from dunscaith.node.machine import ENDING_SIGNALS
from dunscaith.node.protocol import BEATS_PER_TIMEOUT, SLACK, Order, is_sealed, seal
from dunscaith.node.task import Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# Seconds to wait for an answer while the command has not started and no lease runs.
CONTACT_TIMEOUT = 60
# Seconds between beats while the supervisor has something to decide.
URGENT_INTERVAL = 0.25
# Seconds for the supervisor to hear the report, once the scheduler has told this process to end.
REPORT_TIMEOUT = 2
# Seconds for which all ranks must have stood still, for the supervisor to get a beat each second.
STILL = 8
# The year 3000, so that an answer's time can be written as a date.
LATEST_TIME = 32_503_680_000


class Heartbeat:
    def __init__(self, task: Task, srun_address: str) -> None:
        self.task, self.config, self.machine = task, task.config, task.machine
        self.timeout, self.leased = float(self.config["timeout"]), self.config["leased"]
        supervisor, self.via = self.config["supervisor"], srun_address
        # `via` is the supervisor's address. srun's is best, unless it is another node's loopback.
        remote = task.place.node != supervisor["node"]
        if not self.via or (remote and self.via.startswith(("127.", "::1"))):
            self.via = supervisor["host"]
        self.socket, self.address = self.machine.socket_to(self.via, supervisor["port"])
        # When the latest beat that has been answered was sent. The lease runs from then.
        self.answered_at = self.machine.monotonic()
        # The time beyond which the heirs' leases do not let this task run.
        self.bound = math.inf
        # The supervisor's clock in its latest answer, which the next beat sends back.
        self.echo: float | None = None
        # Whether the supervisor has ever answered, and whether the scheduler is ending the step.
        self.heard = self.terminated = False
        # Whether this shim has given the supervisor up for lost.
        self.orphaned = False
        # When the task's processes were sent SIGSTOP, if they are still stopped.
        self.frozen_at: float | None = None
        # Whether the ranks have been asked for a rescue, since the lease was last renewed in time.
        self._is_doubting = False
        for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, task.stop_signal):
            self.machine.on_signal(number, self._on_signal)

    def run(self) -> None:
        """Start the task, and beat until it has reported and the supervisor agrees or is lost."""
        task, machine = self.task, self.machine
        runner, next_beat, reported_at = machine.background(task.run), 0.0, math.inf
        while True:
            now = machine.monotonic()
            self._check_lease(now, saved=bool(task.report) and not runner.is_alive())
            self._rescue_before_lease_ends(now)
            if task.order >= Order.KILL and not task.report:
                task.program.signal_all(signal.SIGKILL)
            if now >= next_beat:
                next_beat = now + self._send_beat(now)
            if task.report:
                reported_at = min(reported_at, now)
                is_overdue = self.terminated and now - reported_at > REPORT_TIMEOUT
                if task.order is Order.LEAVE or self.orphaned or task.contact_error or is_overdue:
                    break
            until = min([next_beat, *(end for end in (self._lease_end(), self.bound) if end > now)])
            if machine.wait(self.socket, until - now):
                next_beat = 0
            if machine.monotonic() - until > self.timeout / 2:
                self._freeze_after_pause()
            self._receive()
            task.woken.set()
        self._send_beat(now)
        task.dismissed.set()
        runner.join(self.timeout)

    def _on_signal(self, number: int) -> None:
        self.terminated |= number in ENDING_SIGNALS
        self.task.sequence.is_terminated |= number == signal.SIGTERM
        if number in ENDING_SIGNALS or number == self.task.stop_signal:
            self.task.stop()
        else:
            self.task.forward(number)

    def _lease_end(self) -> float:
        if self.task.order is Order.WAIT and not (self.leased and self.heard):
            return self.answered_at + max(self.timeout, CONTACT_TIMEOUT)
        return self.answered_at + self.timeout

    def _check_lease(self, now: float, saved: bool) -> None:
        """Kill the task if its lease has run out, or if the supervisor could never be reached.

        In a job without a lease, silence ends no command, and the shim stays until its report is
        `saved` in the record.
        """
        task = self.task
        if now >= self.bound and not (self.frozen_at or task.report) and task.order < Order.KILL:
            task.expired = True
            task.obey(Order.KILL)
        if now < self._lease_end() or task.contact_error:
            return
        if self.leased and self.heard:
            # A supervisor that only hung reads the last beats, and must learn why the task died.
            task.expired |= not task.report and task.order < Order.KILL
            self.orphaned = True
            task.obey(Order.KILL)
        elif task.order is Order.WAIT:
            task.contact_error = (
                f"no answer by UDP from the supervisor at {self.via}; ask an administrator to "
                "allow UDP between the nodes of a job, or use one node and no spare"
            )
            self.orphaned = self.heard
            task.obey(Order.KILL)
        else:
            self.orphaned = saved

    def _rescue_before_lease_ends(self, now: float) -> None:
        """Have the ranks save once two answers are missing, and then take no step that may be lost.

        A silent heir shortens the lease too, but the supervisor is then there to ask.
        """
        task, hooks = self.task, self.task.program.hooks
        is_unanswered = now - self.answered_at > 2.5 * self.timeout / BEATS_PER_TIMEOUT
        if not (is_unanswered and self.leased and task.order is Order.RUN):
            self._is_doubting = False
        elif not self._is_doubting:
            self._is_doubting = True
            hooks.ask_for_rescue()
        elif hooks.has_saved and not self.frozen_at:
            self.frozen_at = now
            task.program.signal_all(signal.SIGSTOP)

    def _send_beat(self, now: float) -> float:
        """Send the task's state to the supervisor, and return the seconds until the next beat."""
        task, hooks = self.task, self.task.program.hooks
        rescued, counts = task.rescued, hooks.read(task.clock_offset)
        pulses = hooks.pulses(0 if self.frozen_at else max(self.timeout / 4, STILL))
        beat = {
            "task": task.place.number,
            "node": task.place.node,
            "sent": now,
            "lease": self._lease_end() - now if self.leased else self.timeout,
            "echo": self.echo,
            "via": self.via,
            "port": task.program.port,
            "serverPort": task.program.server_port,
            "output": task.output,
            "ready": task.ready,
            "signalled": task.signalled_at is not None,
            "dumped": task.dumped,
            "lingering": task.lingering,
            "kinds": task.sequence.kinds,
            "failure": task.failure,
            "counts": counts,
            "pulses": pulses,
            "usage": task.program.meter.reading,
            "rescued": rescued,
            "failedTasks": task.failed_tasks,
            "report": task.report,
        }
        with suppress(OSError):
            self.socket.sendto(seal(self.config["secret"], beat), self.address)
        urgent = task.order is not Order.RUN or task.report or self.frozen_at or hooks.is_rescuing
        usual = min(self.timeout / BEATS_PER_TIMEOUT, SLACK / 2 if task.is_heir else math.inf)
        if pulses and all(each["still"] > STILL for each in pulses):
            usual = min(usual, 1)
        return (
            min(usual, URGENT_INTERVAL) if urgent or self.bound - now < self.timeout / 2 else usual
        )

    def _receive(self) -> None:
        try:
            datagram = self.socket.recv(65536)
        except OSError:
            return
        if is_sealed(self.config["secret"], datagram) and not self.orphaned:
            with suppress(ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
                self._apply_answer(json.loads(datagram))

    def _apply_answer(self, answer: Json) -> None:
        """Renew the lease, and pass the supervisor's order on to the task.

        If the answer is malformed, raise an error before anything is changed.
        """
        task, now, order = self.task, self.machine.monotonic(), Order(answer["order"])
        sent, their_time, doubt = float(answer["sent"]), float(answer["now"]), answer["doubt"]
        masters = [(str(address), int(port)) for address, port in answer["masters"]]
        bound, echo = sent + float(answer.get("bound", math.inf)), float(answer.get("clock", 0))
        lacks_master = order is Order.RUN and len(masters) <= self.config["part"]
        if lacks_master or not (0 <= sent <= now and 0 <= their_time < LATEST_TIME):
            raise ValueError(answer)
        if not self.heard or now - sent < 0.1:
            task.clock_offset = their_time - self.machine.time()
        self.bound = max(self.bound, bound) if self.heard else bound
        # The supervisor counts an heir's lease from its answer, which is later than the beat.
        self.answered_at, self.heard = max(self.answered_at, now if task.is_heir else sent), True
        self.echo = max(self.echo or 0, echo)
        if self.bound <= now and order < Order.KILL:
            return
        if self.frozen_at and sent >= self.frozen_at and not doubt:
            self.frozen_at = None
            task.program.signal_all(signal.SIGCONT)
        task.masters = task.masters or masters
        task.read_answer(answer)
        task.obey(order)

    def _freeze_after_pause(self) -> None:
        """Send SIGSTOP to a leased task's processes, until the supervisor says that they may go on.

        The shim has just been paused, perhaps with its whole job, so it cannot tell whether the
        supervisor has given it up meanwhile. Its lease starts again from now.
        """
        self.answered_at = self.machine.monotonic()
        if self.leased and not self.frozen_at:
            self.frozen_at = self.machine.monotonic()
            self.task.program.signal_all(signal.SIGSTOP)
