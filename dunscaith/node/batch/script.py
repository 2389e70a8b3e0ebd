"""Runs a batch job's script, with the files and the variables that sbatch would give it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.batch import ssh
from dunscaith.node.batch.outcome import Outcome, failure_files
from dunscaith.node.batch.tee import Tee, write_all
from dunscaith.node.errors import SHORT_TAIL
from dunscaith.node.failure import STEP_OUT_OF_MEMORY, NotStartedError
from dunscaith.node.program import Program
from dunscaith.node.protocol import CONFIG_VARIABLE, Place
from dunscaith.node.signal_handlers import is_shell, kind_of
from dunscaith.node.signal_targets import POLL_INTERVAL, SignalTargets
from dunscaith.node.stop_sequence import Kind, StopSequence
from dunscaith.node.stopping import Stopping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# Seconds for the child that an srun leaves when it is killed to have the scheduler end its step.
CANCEL_TIMEOUT = 1


class ScriptProgram(Program):
    """The script and its own processes. The tasks of its steps are the monitors' to handle."""

    def __init__(self, config: Config, place: Place, config_path: str) -> None:
        super().__init__(config, place)
        self._config_path, self._start = config_path, config["script"]
        self._srun = config["steps"].get("program", "")
        self._outcome, self._tees = Outcome(), list[Tee]()
        self._events_read, self._events_write = os.pipe()
        self._listener = Thread(target=self._listen, daemon=True)
        self._has_exited_zero = self._is_out_of_memory = False
        # The children of the sruns that have been killed.
        self._cancellers: set[int] = set()

    def start(self, masters: list[tuple[str, int]]) -> None:
        for holder in self._port_holders:
            holder.close()
        self._oom_kills.watch_own()
        self._listener.start()
        variables = self._relay_variables()
        self._run(lambda: self.command.build_script(variables, self._pipe), self._open_streams())
        self.meter.start(reads_gpus=True)

    def wait(self) -> int:
        """Return the script's exit code, or that of the first failure which it has passed over."""
        code = super().wait()
        self._has_exited_zero = not code
        os.write(self._events_write, b"\nend\n")
        self._listener.join()
        self._drain_output()
        if not code:
            self._outcome.count_unwatched(self.config["ends"])
        elif " | " in (failed := self._outcome.failed):
            write_all(self._log, f"dunscaith: a program has failed in: {failed}\n".encode())
        if code or not self._outcome.unhandled:
            return code
        first = self._outcome.unhandled[0]
        message = f"dunscaith: exit code {first.code} was not handled: {first.text}\n"
        write_all(self._log, message.encode())
        return first.code

    def step_failure(self) -> Json | None:
        """Return the failure of the rank that made the script fail, or None if no rank did.

        That rank's last lines are written to a file beside the logs.
        """
        found = self._outcome.first_failure(self.config["ends"], self._has_exited_zero)
        if found is None:
            is_reported = STEP_OUT_OF_MEMORY.search(self.tail(self.place.log)[-SHORT_TAIL:])
            self._is_out_of_memory = self._oom_kills.poll() or bool(is_reported)
            return None
        self._is_out_of_memory = found["outOfMemory"]
        failure: Json = found["failure"]
        with suppress(OSError), open(self._path(failure["log"]), "w") as file:
            file.write(found["tail"])
        return failure

    def is_out_of_memory(self) -> bool:
        return self._is_out_of_memory

    def deliver(self, number: int) -> None:
        """Send a signal to the script alone, as the scheduler does."""
        processes.send([self._first_process()], number)

    def stop(self, number: int, workers: list[int], search: bool, sequence: StopSequence) -> None:
        """End the script as the scheduler would, but only once its trainers have saved.

        A shell with no trap is paused meanwhile, since its next line may take the stop for success.
        """
        script = self._first_process()
        if sequence.spares_script and not self._targets(number, workers, search).has_saver:
            sequence.set_remaining(self, ())
            while sequence.spares_script and processes.stat(script):
                time.sleep(POLL_INTERVAL)
        held = [] if sequence.scheduler_signalled_all else _plain_shells(script, number)
        processes.send(held, signal.SIGSTOP)
        targets = self._targets(number, workers, search)
        if not (sequence.scheduler_signalled_all and number == signal.SIGTERM):
            processes.send(targets.drivers, number)
        Stopping(targets, sequence, held).run()
        # An srun that is killed takes its tasks with it.
        while _sruns(self._srun, processes.process_tree()):
            time.sleep(2 * POLL_INTERVAL)

    def signal_all(self, number: int) -> None:
        if number == signal.SIGKILL:
            tree = processes.process_tree()
            self._cancellers |= {
                child
                for srun in _sruns(self._srun, tree)
                for child in tree.get(srun, [])
                if processes.is_fork(child)
            }
        processes.send((p for p in processes.descendants() if p not in self._cancellers), number)

    def end(self) -> None:
        self.signal_all(signal.SIGKILL)
        deadline = time.monotonic() + CANCEL_TIMEOUT
        while any(map(processes.stat, self._cancellers)) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL / 5)
        super().end()
        self._drain_output()
        for name in (
            name for names in failure_files(self.config["ends"]).values() for name in names
        ):
            with suppress(OSError):
                os.unlink(os.path.join(self.config["ends"], name))

    def _targets(self, number: int, workers: list[int], search: bool) -> ScriptTargets:
        return ScriptTargets(number, self._first_process() if search else 0, self._srun)

    def _relay_variables(self) -> dict[str, str]:
        """Return the variables that mark the script's steps, and that `runtime/relay.sh` reads."""
        return {
            CONFIG_VARIABLE: self._config_path,
            "SLURM_DUNSCAITH_PYTHON": sys.executable,
            "SLURM_DUNSCAITH_LIBRARIES": os.environ.get("LD_LIBRARY_PATH", ""),
            "SLURM_DUNSCAITH_CODE": self.config["code"],
            "DISPATCH_SCRIPT_PIPE": f"/proc/{os.getpid()}/fd/{self._events_write}",
            "DISPATCH_SCRIPT_PATH": self._start["relays"],
        }

    def _open_streams(self) -> tuple[int, int, int]:
        """Return the script's three streams. Its output goes to the log, and to its own files."""
        files, writers = self._start["files"], dict[str, int]()
        output = files.get("output", os.devnull)
        error = files.get("error", output)
        try:
            for path in dict.fromkeys((output, error)):
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                target = os.open(path, flags | (0 if self._start["appends"] else os.O_TRUNC), 0o666)
                source, writers[path] = os.pipe()
                self._tees.append(Tee(source, target, self._keep, *self._tees))
            stdin = os.open(files["input"], os.O_RDONLY) if "input" in files else subprocess.DEVNULL
        except OSError as problem:
            message = f"{problem.filename} cannot be opened: {problem.strerror}"
            raise NotStartedError(message) from None
        return stdin, writers[output], writers[error]

    def _keep(self, block: bytes) -> None:
        write_all(self._log, block)

    def _drain_output(self) -> None:
        for tee in self._tees:
            tee.drain()

    def _listen(self) -> None:
        with open(self._events_read, errors="replace", newline="\n", closefd=False) as pipe:
            for line in iter(pipe.readline, "end\n"):
                self._outcome.read(line.removesuffix("\n"))


class ScriptTargets(SignalTargets):
    """A script's processes, less its sruns, which would answer a signal by killing their tasks."""

    def __init__(self, number: int, script: int, srun: str) -> None:
        self._srun, self._callers = srun, set[int]()
        super().__init__(number, [], script)
        # The processes with a handler that wait for steps. They save nothing, and hold nobody up.
        self.drivers = [
            pid for pid in self.workers if pid in self._callers and self.kind(pid) < Kind.NO_HANDLER
        ]
        self.workers = [pid for pid in self.workers if pid not in self.drivers]

    @property
    def has_saver(self) -> bool:
        return any(not is_shell(pid) and self.kind(pid) <= Kind.MAY_SAVE for pid in self.workers)

    def read_tree(self) -> processes.Tree:
        tree = processes.process_tree()
        sruns = set(_sruns(self._srun, tree))
        own = processes.family([os.getpid()], tree)
        self._callers = {pid for pid in own if not sruns.isdisjoint(processes.family([pid], tree))}
        return {pid: [each for each in tree[pid] if each not in sruns] for pid in tree}

    def find_roots(self, command: int) -> list[int]:
        return self._command_or_orphans(command)


def _sruns(name: str, tree: processes.Tree) -> list[int]:
    """List the script's sruns, and each ssh that stands for a task as an srun does."""
    own = processes.family(processes.offspring(tree), tree)
    return [pid for pid in own if processes.read(pid, "comm") == f"{name}\n" or ssh.is_client(pid)]


def _plain_shells(script: int, number: int) -> list[int]:
    """List the script's shell and the shells that it has started, less those with a trap.

    A shell that reads a pipe is left out too, since its writer would block if it were paused.
    """
    tree, shells = processes.process_tree(), [script] if is_shell(script) else []
    for pid in shells:
        shells += filter(is_shell, tree.get(pid, []))
    return [
        pid
        for pid in shells
        if kind_of(pid, number) is Kind.NO_HANDLER
        and not processes.readlink(pid, "fd/0").startswith("pipe:")
    ]
