"""A task's life: get ready, wait for the order, run, stop, and report."""

from __future__ import annotations

import signal
import time
from contextlib import suppress

from dunscaith.node.failure import NotStartedError, last_line, read_failure
from dunscaith.node.machine import Machine
from dunscaith.node.program import Program
from dunscaith.node.protocol import Order, Place
from dunscaith.node.stop_sequence import Turns
from dunscaith.node.torchrun import Workers, wraps_workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Thread

    from dunscaith.node.protocol import Config, Json

LATE_SIGNAL = 0.3
# Between tries to use a record root that is out of order.
RETRY = 2
# For the stop file, which comes before the signal unless the root is stalling.
STOP_FILE_LIMIT = 1
# Between looks at whether anything could save, while the supervisor asks.
KINDS_INTERVAL = 1


class Task:
    """`run` has a thread of its own, and rings the machine's bell when there is news."""

    def __init__(self, config: Config, place: Place, program: Program, machine: Machine) -> None:
        self.config, self.place, self.program, self.machine = config, place, program, machine
        named = signal.Signals.__members__.get(config["stopSignal"])
        # With `stopSignal: none` there is only the stop file.
        self.stop_signal, self.sends_signal = named or signal.SIGTERM, named is not None
        self._stopper: Thread | None = None
        self._looker: Thread | None = None
        self.turns = Turns(config, machine)
        self.wraps, self.workers = wraps_workers(config), Workers(config)
        self.order, self._ordered = Order.WAIT, machine.event()
        # Set each time that the main thread, which handles the signals, has woken.
        self.woken = machine.event()
        # Set when the shim is leaving, and tries no more to write the report.
        self.dismissed = machine.event()
        self.masters: list[tuple[str, int]] = []
        # What has still to hand over to the command.
        self.stages = ["setup"] * bool(config["setup"]) + ["the image"] * bool(config["entrance"])
        # What turns this node's time into the supervisor's.
        self.clock_offset = 0.0
        self.output = 0
        self.ready = self.started = self.running = self.dumped = self.stopping = False
        # The command has exited, and has left processes that may be saving.
        self.lingering = False
        self.is_heir = place.number in config.get("heirs", ())
        # It was killed at the end of a lease that an heir had bound.
        self.expired = False
        self.code = 1
        # Why the command will never be told to run.
        self.obstacle = ""
        self.signalled_at: str | None = None
        self.exited_at: str | None = None
        self.failure: Json | None = None
        self.report: Json | None = None

    def run(self) -> None:
        message = ""
        try:
            outcome = self._run_command() if self._get_ready() else "killed"
        except NotStartedError as error:
            outcome, message = error.outcome, str(error)
        except OSError as error:
            outcome, message = "not-started", f"{error.filename}: {error.strerror}"
        if self.obstacle:
            outcome, message = "not-started", self.obstacle
        elif outcome != "exited-zero" and self.order >= Order.KILL and not self.ready:
            outcome, message = "killed", ""
        self.program.end()
        self.program.run_exit_trap(self.failure["exitCode"] if self.failure else self.code)
        self.report = {
            "task": self.place.number,
            "node": self.place.node,
            "outcome": outcome,
            "unanswered": bool(self.obstacle),
            "failure": self.failure,
            "message": message[:1000],
            "signalledAt": self.signalled_at,
            "exitedAt": self.exited_at,
            "expired": self.expired,
            # After a clean end or a stop, the others may go on for long without this shim.
            "binding": self.is_heir and outcome != "exited-zero" and not self.signalled_at,
            "outOfMemory": self.program.is_out_of_memory(),
            "outlived": self.workers.unfinished,
        }
        self.machine.wake_up()
        while not (self.program.save(self.report) or self.dismissed.wait(RETRY)):
            pass

    def obey(self, order: Order) -> None:
        """Orders only ever go forward."""
        if self.turns.is_asked and not (self._looker and self._looker.is_alive()):
            self._looker = self.machine.background(self._look_at_kinds)
        if order <= self.order:
            return
        self.order = order
        if order is Order.STOP:
            self.stop()
        elif order is Order.DUMP:
            self.machine.background(self._dump_stacks)
        self._ordered.set()

    def stop(self) -> None:
        """Send each worker the stop signal, once."""
        if self.stopping or self.report:
            return
        self.stopping = True
        self.turns.begin()
        if not self.started or (self.running and not self.workers.have_left):
            self.signalled_at = self._now()
            self._ordered.set()
            self._stop_workers(*self._recipients())
        else:
            self.turns.note_left(self, ())

    def forward(self, number: int) -> None:
        """Who the workers are is fixed now. Finding them can block, so that is left for later."""
        workers, search = self._recipients()
        self.machine.background(lambda: self.program.forward(number, workers, search))

    def _stop_workers(self, workers: list[int], search: bool) -> None:
        def stop() -> None:
            self.machine.background(self._create_stop_file).join(STOP_FILE_LIMIT)
            if self.turns.signals_every_process and not self.turns.is_terminated:
                # The scheduler's own signal may have reached another node first, or the workers.
                self.machine.sleep(LATE_SIGNAL)
            if self.sends_signal:
                self.program.stop(self.stop_signal, workers, search, self.turns)
            self.turns.note_left(self, ())

        self._stopper = self.machine.background(stop)

    def _look_at_kinds(self) -> None:
        while self.turns.is_asked and not (self.stopping or self.report):
            self.turns.note_seen(self.program.kinds(self.stop_signal, *self._recipients()))
            self.machine.sleep(KINDS_INTERVAL)
        self.turns.note_seen(None)

    def _create_stop_file(self) -> None:
        while not (self.program.create_stop_file() or self.report):
            self.machine.sleep(RETRY)

    def _recipients(self) -> tuple[list[int], bool]:
        unwrapped = bool(self.stages) or not self.wraps
        return list(self.workers.living.values()), self.running and unwrapped

    def _now(self) -> str:
        moment = self.machine.time() + self.clock_offset
        return time.strftime("%FT%T", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06}Z"

    def _get_ready(self) -> bool:
        """Returns whether the order is to run."""
        while not self.program.open():
            if self._ordered.wait(RETRY):
                return False
        if self.config["watchOutput"]:
            self.machine.background(self._watch_output)
        self.program.prepare()
        self.ready = True
        self.machine.wake_up()
        self._ordered.wait()
        return self.order is Order.RUN and not self.stopping

    def _run_command(self) -> str:
        self.program.start(self.masters)
        self.running = self.started = True
        if self.signalled_at and not self.wraps:
            self._stop_workers(*self._recipients())
        listener = self.machine.background(self._listen)
        self.code = code = self.program.wait()
        if not self.wraps:
            self.exited_at = self._now()
            self._await_late_signal(code)
        listener.join()
        self.running = False
        outcome = self._outcome(code)
        if self._stopper:
            self._stopper.join(LATE_SIGNAL)
            self.lingering = self._stopper.is_alive()
            self._stopper.join()
            self.program.drain()
        return outcome

    def _await_late_signal(self, code: int) -> None:
        """A scheduler that signals every process reaches this one last. A worker that has saved
        and left by then must not pass for one that had finished."""
        if code in (0, 128 + signal.SIGTERM) and not self.stopping:
            self.machine.sleep(LATE_SIGNAL)
            # On a node that stalled meanwhile, the signal may have come and not been handled.
            self.woken.clear()
            self.machine.wake_up()
            self.woken.wait()

    def _outcome(self, code: int) -> str:
        place, workers = self.place, self.workers
        if code and self.order >= Order.KILL and not self.failure and not workers.absent:
            return "killed"
        if self.stages and not self.signalled_at:
            said = last_line(self.program.tail(place.log))
            raise NotStartedError(f"{self.stages[0]} exited with code {code}{said}")
        if workers.absent:
            raise NotStartedError("the workers' program cannot be found")
        if code and not self.failure:
            if not self.wraps:
                self.program.copy_redirected_output(code)
            self.failure = workers.failure_to_retry or self._failed(place.number, code, place.log)
        return "failed" if self.failure else "killed" if workers.unfinished else "exited-zero"

    def _listen(self) -> None:
        for word, rank, number in self.program.messages():
            if word in ("set-up", "entered"):
                self.stages = self.stages[1:]
            elif word == "absent":
                self.workers.absent = True
            elif word == "start":
                self.workers.started(rank, number)
                if self.signalled_at:
                    self._stop_workers([number], search=False)
            else:
                self._worker_ended(rank, number)

    def _worker_ended(self, rank: int, code: int) -> None:
        workers, self.exited_at = self.workers, self._now()
        if code or len(workers.living) == 1:
            self._await_late_signal(code)
        workers.living.pop(rank, None)
        if not code:
            return
        if self.order >= Order.KILL and code == 128 + signal.SIGKILL:
            workers.killed = True
            return
        failure = self._failed(rank, code, self.place.worker_log(rank))
        if workers.restarts:
            workers.failure_to_retry = workers.failure_to_retry or failure
        elif not self.failure or (self.failure["followsPeer"] and not failure["followsPeer"]):
            self.failure = failure
            self.machine.wake_up()

    def _failed(self, rank: int, code: int, log: str) -> Json:
        return read_failure(self.place, rank, code, self._now(), log, self.program.tail(log))

    def _dump_stacks(self) -> None:
        self.program.dump_stacks(self.stop_signal, *self._recipients())
        self.dumped = True
        self.machine.wake_up()

    def _watch_output(self) -> None:
        while not self.report:
            with suppress(OSError):
                logs = [self.place.log, *map(self.place.worker_log, self.workers.ranks)]
                self.output = self.program.size(logs)
            self.machine.sleep(min(self.config["timeout"] / 20, 1))
