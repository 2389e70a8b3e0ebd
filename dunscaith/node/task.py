"""Runs one task as the supervisor orders: prepare, wait, run, stop and report."""

from __future__ import annotations

import signal
import time
from contextlib import suppress

from dunscaith.node.failure import NotStartedError, last_line, read_failure
from dunscaith.node.launchers import wraps_workers
from dunscaith.node.machine import Machine
from dunscaith.node.program import Program
from dunscaith.node.protocol import Order, Place
from dunscaith.node.stop_sequence import StopSequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Thread

    from dunscaith.node.protocol import Config, Json

# All in seconds. For the scheduler's signal to reach the shim, after it has reached a worker.
LATE_SIGNAL_TIMEOUT = 0.3
# Between retries during an outage of the record root.
ROOT_RETRY_INTERVAL = 2
# For the stop file, which comes before the signal unless the root is stalling.
STOP_FILE_TIMEOUT = 1
# For the processes that a failed command has left to finish a rescue, and between looks at that.
RESCUE_TIMEOUT, RESCUE_INTERVAL = 600, 0.05
# Between polls of whether anything could save, while the supervisor asks.
KINDS_INTERVAL = 1


class Workers:
    """The state of one torchrun's workers, as worker.sh has reported it."""

    def __init__(self, config: Config) -> None:
        # Whether torchrun itself restarts the workers after a failure.
        self.restarts = bool((config["torchrun"] or {}).get("restarts"))
        # The process ids of the running workers, by rank.
        self.living: dict[int, int] = {}
        self.ranks: frozenset[int] = frozenset()
        # Whether their program was not found, and whether the shim has killed a worker.
        self.absent = self.killed = False
        # A failure that counts only if torchrun starts no worker after it.
        self.failure_to_retry: Json | None = None

    def started(self, rank: int, pid: int) -> None:
        self.living[rank], self.failure_to_retry = pid, None
        self.ranks |= {rank}

    @property
    def have_exited(self) -> bool:
        return bool(self.ranks) and not self.living

    @property
    def unfinished(self) -> bool:
        """Return whether a worker was killed or reported no exit, whatever torchrun's own code."""
        return bool(self.living) or self.killed


class Task:
    """The state that the heartbeat reports, and the work behind it.

    `run` has a thread of its own, and wakes the main thread when there is news. The main thread
    calls `obey`, `stop` and `forward`, which never block.
    """

    def __init__(self, config: Config, place: Place, program: Program, machine: Machine) -> None:
        self.config, self.place, self.program, self.machine = config, place, program, machine
        named = signal.Signals.__members__.get(config["stopSignal"])
        # With `stopSignal: none` there is only the stop file.
        self.stop_signal, self.sends_signal = named or signal.SIGTERM, named is not None
        self._stopper: Thread | None = None
        self._kinds_poller: Thread | None = None
        self.sequence = StopSequence(config, machine)
        self.wraps, self.workers = wraps_workers(config), Workers(config)
        self.order, self._ordered = Order.WAIT, machine.event()
        # Set each time that the main thread, which handles the signals, has woken.
        self.woken = machine.event()
        # Set when the shim is about to exit, which ends the retries of writing the report.
        self.dismissed = machine.event()
        self.masters: list[tuple[str, int]] = []
        # What runs before the command and has not yet handed over to it, as messages name it.
        wrappers = {"setup": config["setup"], "the image": config["entrance"]}
        self.pending_wrappers = [name for name, is_used in wrappers.items() if is_used]
        # The seconds to add to this node's clock to get the supervisor's.
        self.clock_offset = 0.0
        # The bytes that the task has printed.
        self.output = 0
        self.ready = self.started = self.running = self.dumped = self.stopping = False
        # The command has exited, and has left processes that may be saving.
        self.lingering = False
        self.is_heir = place.number in config.get("heirs", ())
        # The task was killed because its lease ran out.
        self.expired = False
        self.code = 1
        # The error, if the supervisor could not be reached before it gave the order to run.
        self.contact_error = ""
        self.signalled_at: str | None = None
        # When a script's own warning of its time limit came, which stops nothing by itself.
        self.warned_at: str | None = None
        self.exited_at: str | None = None
        self.failure: Json | None = None
        self.report: Json | None = None
        # The supervisor's latest request for a rescue, and the latest that has been answered.
        self._rescue = self._rescued = 0
        # How many tasks of a script's steps have failed on this node.
        self.failed_tasks = 0
        program.hooks.on_answer = machine.wake_up

    @property
    def rescued(self) -> int:
        if not self.program.hooks.is_rescuing:
            self._rescued = self._rescue
        return self._rescued

    def run(self) -> None:
        """Run the command, kill what is left of it, and write the task's report."""
        message = ""
        try:
            outcome = self._run_command() if self._get_ready() else "killed"
        except NotStartedError as error:
            outcome, message = error.outcome, str(error)
        except OSError as error:
            outcome, message = "not-started", f"{error.filename}: {error.strerror}"
        if self.contact_error:
            outcome, message = "not-started", self.contact_error
        elif outcome != "exited-zero" and self.order >= Order.KILL and not self.ready:
            outcome, message = "killed", ""
        if outcome == "failed":
            self._await_rescue()
        self.program.end()
        self.program.run_exit_trap(self.failure["exitCode"] if self.failure else self.code)
        self.report = {
            "task": self.place.number,
            "node": self.place.node,
            "outcome": outcome,
            "unanswered": bool(self.contact_error),
            "failure": self.failure,
            "message": message[:1000],
            "signalledAt": self.warned_at or self.signalled_at,
            "exitedAt": self.exited_at,
            "expired": self.expired,
            # Whether this heir's lease still caps the others'. After a clean end or a stop, they
            # may go on for long without this shim.
            "binding": self.is_heir and outcome != "exited-zero" and not self.signalled_at,
            "outOfMemory": self.program.is_out_of_memory(),
            "outlived": self.workers.unfinished,
        }
        self.machine.wake_up()
        while not (self.save_report() or self.dismissed.wait(ROOT_RETRY_INTERVAL)):
            pass

    def save_report(self, **more: object) -> bool:
        """Write the report with the last counts, in case the supervisor is no longer there."""
        counts = self.program.hooks.read(self.clock_offset)
        return self.program.save({**(self.report or {}), "counts": counts, **more})

    def read_answer(self, answer: Json) -> None:
        """Take what the supervisor's answer says besides the order."""
        self.sequence.read_answer(answer)
        if isinstance(number := answer.get("rescue"), int) and number > self._rescue:
            self.program.hooks.ask_for_rescue()
            self._rescue = number
            self.machine.wake_up()

    def obey(self, order: Order) -> None:
        """Act on the supervisor's order, unless that order or a later one has come already."""
        if self.sequence.is_asked and not (self._kinds_poller and self._kinds_poller.is_alive()):
            self._kinds_poller = self.machine.background(self._poll_kinds)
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
        self.sequence.begin()
        if not self.started or (self.running and not self.workers.have_exited):
            self.signalled_at = self._now()
            self._ordered.set()
            self._stop_workers(*self._recipients())
        else:
            self.sequence.set_remaining(self, ())

    def forward(self, number: int) -> None:
        """Pass a signal on to the current workers, in another thread since a search can block."""
        workers, search = self._recipients()
        self.machine.background(lambda: self.program.forward(number, workers, search))

    def _stop_workers(self, workers: list[int], search: bool) -> None:
        self._stopper = self.machine.background(lambda: self._signal_workers(workers, search))

    def _signal_workers(self, workers: list[int], search: bool) -> None:
        self.machine.background(self._create_stop_file).join(STOP_FILE_TIMEOUT)
        if self.sequence.signals_every_process and not self.sequence.is_terminated:
            # The scheduler's own signal may have reached another node first, or the workers.
            self.machine.sleep(LATE_SIGNAL_TIMEOUT)
        if self.sends_signal:
            self.program.stop(self.stop_signal, workers, search, self.sequence)
        self.sequence.set_remaining(self, ())

    def _poll_kinds(self) -> None:
        while self.sequence.is_asked and not (self.stopping or self.report):
            self.sequence.set_running(self.program.kinds(self.stop_signal, *self._recipients()))
            self.machine.sleep(KINDS_INTERVAL)
        self.sequence.set_running(None)

    def _create_stop_file(self) -> None:
        while not (self.program.create_stop_file() or self.report):
            self.machine.sleep(ROOT_RETRY_INTERVAL)

    def _recipients(self) -> tuple[list[int], bool]:
        """Return the `workers` and `search` arguments for those methods of `Program` that signal.

        `search` is True while the command runs and worker.sh cannot be relied on for the workers.
        """
        unwrapped = bool(self.pending_wrappers) or not self.wraps
        return list(self.workers.living.values()), self.running and unwrapped

    def _now(self) -> str:
        """Return the time on the supervisor's clock, in ISO format."""
        moment = self.machine.time() + self.clock_offset
        return time.strftime("%FT%T", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06}Z"

    def _get_ready(self) -> bool:
        """Prepare the task, wait for an order, and return whether that order is to run."""
        while not self.program.open():
            if self._ordered.wait(ROOT_RETRY_INTERVAL):
                return False
        if self.config["watchOutput"]:
            self.machine.background(self._watch_output)
        self.program.prepare()
        self.ready = True
        self.machine.wake_up()
        return self._await_order()

    def _await_order(self) -> bool:
        self._ordered.wait()
        return self.order is Order.RUN and not self.stopping

    def _run_command(self) -> str:
        """Run the command to its end, wait for any save, and return the outcome."""
        self.program.start(self.masters)
        self.running = self.started = True
        if self.signalled_at and not self.wraps:
            self._stop_workers(*self._recipients())
        listener = self.machine.background(self._read_messages)
        self.code = code = self.program.wait()
        if not self.wraps:
            self.exited_at = self._now()
            self._await_late_signal(code)
        listener.join()
        if self.stopping and not self._stopper:
            # The main thread may be halfway through `stop`, and what is saving must be waited for.
            self._await_main_thread()
        self.running = False
        outcome = self._outcome(code)
        if self._stopper:
            self._stopper.join(LATE_SIGNAL_TIMEOUT)
            self.lingering = self._stopper.is_alive()
            self._stopper.join()
            self.program.drain()
        return outcome

    def _await_rescue(self) -> None:
        """Let the ranks that a failed command has left behind save, before they are killed."""
        hooks, limit = self.program.hooks, self.machine.monotonic() + RESCUE_TIMEOUT
        hooks.ask_for_rescue()
        self.machine.wake_up()
        while hooks.is_rescuing and self.order < Order.KILL and self.machine.monotonic() < limit:
            self.machine.sleep(RESCUE_INTERVAL)

    def _await_late_signal(self, code: int) -> None:
        """Wait a moment after an exit, in case a stop signal is on its way to the shim.

        A scheduler that signals every process reaches the shim last. A worker that has saved and
        exited by then must not pass for one that had finished.
        """
        if code in (0, 128 + signal.SIGTERM) and not self.stopping:
            self.machine.sleep(LATE_SIGNAL_TIMEOUT)
            # On a node that stalled meanwhile, the signal may have come and not been handled.
            self._await_main_thread()

    def _await_main_thread(self) -> None:
        """Return when the main thread has handled the signals and the orders that it has had."""
        self.woken.clear()
        self.machine.wake_up()
        self.woken.wait()

    def _outcome(self, code: int) -> str:
        """Return "exited-zero", "failed" or "killed", or raise if the command never started."""
        place, workers = self.place, self.workers
        if code and self.order >= Order.KILL and not self.failure and not workers.absent:
            return "killed"
        if self.pending_wrappers and not self.signalled_at:
            last_output = last_line(self.program.tail(place.log))
            raise NotStartedError(
                f"{self.pending_wrappers[0]} exited with code {code}{last_output}"
            )
        if workers.absent:
            raise NotStartedError("the workers' program cannot be found")
        if code and not self.failure:
            if not self.wraps:
                self.program.copy_redirected_output(code)
            self.failure = workers.failure_to_retry or self._read_failure(
                place.number, code, place.log
            )
        return "failed" if self.failure else "killed" if workers.unfinished else "exited-zero"

    def _read_messages(self) -> None:
        for event, rank, number in self.program.messages():
            if event in ("set-up", "entered"):
                self.pending_wrappers = self.pending_wrappers[1:]
            elif event == "absent":
                self.workers.absent = True
            elif event == "start":
                self.workers.started(rank, number)
                if self.signalled_at:
                    self._stop_workers([number], search=False)
            else:
                self._worker_ended(rank, number)

    def _worker_ended(self, rank: int, code: int) -> None:
        """Record a worker's exit. A failure of its own replaces one that only followed a peer's."""
        workers, self.exited_at = self.workers, self._now()
        if code or len(workers.living) == 1:
            self._await_late_signal(code)
        workers.living.pop(rank, None)
        if not code:
            return
        if self.order >= Order.KILL and code == 128 + signal.SIGKILL:
            workers.killed = True
            return
        failure = self._read_failure(rank, code, self.place.worker_log(rank))
        if workers.restarts:
            workers.failure_to_retry = workers.failure_to_retry or failure
        elif not self.failure or (self.failure["followsPeer"] and not failure["followsPeer"]):
            self.failure = failure
            self.machine.wake_up()

    def _read_failure(self, rank: int, code: int, log: str) -> Json:
        node, pod, text = self.place.node, self.place.pod, self.program.tail(log)
        return read_failure(node, pod, rank, code, self._now(), log, text)

    def _dump_stacks(self) -> None:
        self.program.dump_stacks(self.stop_signal, *self._recipients())
        self.dumped = True
        self.machine.wake_up()

    def _watch_output(self) -> None:
        """Keep `output` up to date until the task ends. The supervisor detects a stall from it."""
        while not self.report:
            with suppress(OSError):
                logs = [self.place.log, *map(self.place.worker_log, self.workers.ranks)]
                self.output = self.program.size(logs)
            self.machine.sleep(min(self.config["timeout"] / 20, 1))
