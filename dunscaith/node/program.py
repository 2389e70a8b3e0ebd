"""Starts a task's command, captures its output in a log, and handles its processes and files.

Whatever `task` does to real processes and files goes through here, so that the simulation can
replace it. Under torchrun, `runtime/worker.sh` gives each worker a log of its own.
"""

from __future__ import annotations

import errno
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.command import Command, interfaces
from dunscaith.node.container import SharedContainer
from dunscaith.node.failure import (
    MemoryKills,
    NotStartedError,
    last_line,
    shell_code,
    tail,
    without_blocking,
)
from dunscaith.node.hooks import Listener
from dunscaith.node.protocol import Place, report_name
from dunscaith.node.redirections import Redirections
from dunscaith.node.shell import watch_shells
from dunscaith.node.signal_targets import POLL_INTERVAL, SignalTargets
from dunscaith.node.stop_sequence import Kind, StopSequence
from dunscaith.node.stopping import Stopping
from dunscaith.node.usage import Meter
from dunscaith.node.warm_start import WarmStart

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# Timeouts are in seconds.
HEALTH_CHECK_TIMEOUT = 300
# For the setup's EXIT trap, and for the readers of pipes once the workers have exited.
TRAP_TIMEOUT, DRAIN_TIMEOUT = 60, 1
# The errors of a shared file system while it is read-only, full or away.
OUTAGES = (
    *(errno.EROFS, errno.ENOSPC, errno.EDQUOT),
    *(errno.ENOENT, errno.ESTALE, errno.EIO, errno.ENOTCONN),
)
# A line on the pipe from a script around the command: an event, a rank and a number.
#   set-up   the setup has finished               trap     PID waits to run the setup's EXIT trap
#   entered  the command starts as PID            adopt    PID belongs to the task
#   start    a torchrun worker starts as PID      exit     that worker has exited with CODE
#   absent   the program cannot be found          end      the command has exited
MESSAGE = re.compile(rb"(set-up|trap|adopt|entered|absent|start|exit|end) (\d{1,9}) (\d{1,9})\n")


class Program:
    """The command of one task, from its preparation until its last process is dead.

    The methods that deal with signals take the signal's `number` and the `workers` that worker.sh
    has reported. With `search`, they look for the workers under the command instead.
    """

    def __init__(self, config: Config, place: Place) -> None:
        warm = WarmStart(config, place) if "preload" in config else None
        self.config, self.place, self.command = config, place, Command(config, place, warm)
        self._container, self._oom_kills = SharedContainer(config, place.node), MemoryKills()
        # The command's first process in an image or a warm start, where it is not `_process`.
        self._entered = 0
        # Two free ports, for the workers' rendezvous and for a server.
        self.port = self.server_port = 0
        self._port_holders: list[socket.socket] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._gate: subprocess.Popen[bytes] | None = None
        self._log = self._reading = self._writing = -1
        self._pipe = ""
        self._redirections: Redirections | None = None
        self._end_writing = -1
        self.hooks, self.meter = Listener(config), Meter(config, self._processes)

    def open(self) -> bool:
        """Open the task's files in the record root. Return False during an outage of the root."""
        try:
            self.command.read_secrets()
            if self._log < 0:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
                self._log = os.open(self._path(self.place.log), flags, 0o666)
                os.set_blocking(self._log, True)
            self._open_pipe()
        except OSError as error:
            if error.errno not in OUTAGES:
                raise
            return False
        return True

    def prepare(self) -> None:
        """Enter the work directory, run the health check, unpack the image and reserve ports."""
        self.command.enter_work_dir()
        self.hooks.start(self._processes)
        if (checkpoint := self.config["checkpoint"] or "").startswith("/"):
            os.makedirs(checkpoint, exist_ok=True)
        if self.config["healthCheck"] and self.place.local == 0:
            self._check_health()
        self._container.join(self.command.environment())
        if self.place.leads or self.config["serves"]:
            self._port_holders = [_hold_port(), _hold_port()]
            self.port, self.server_port = (each.getsockname()[1] for each in self._port_holders)

    def start(self, masters: list[tuple[str, int]]) -> None:
        # torchrun can bind a port that is still reserved, but other programs may not be able to.
        if not self.config["torchrun"]:
            for holder in self._port_holders:
                holder.close()
        self._run(lambda: self.command.build(masters, self.server_port, self._pipe))
        self.meter.start(reads_gpus=self.place.local == 0 or not self.meter.gpus.sees_all)
        if self.place.leads and (gate := self.config["gate"]):
            self._start_gate(masters[0][0], *gate)

    def _run(
        self, build: Callable[[], tuple[list[str], dict[str, str]]], streams: Sequence[int] = ()
    ) -> None:
        """Start the command whose argv and environment `build` returns."""
        if self.config["setup"]:
            reading, self._end_writing = os.pipe()
            self.command.end_pipe = f"/proc/{os.getpid()}/fd/{reading}"
        self._redirections = Redirections(os.fstat(self._log))
        self._process = self._spawn(*build(), *streams)
        arguments = (self._process.pid, self._first_process, self.config["stallAfter"])
        Thread(target=self._redirections.follow, args=arguments, daemon=True).start()

    def wait(self) -> int:
        """Wait for the command and return its exit code, reaping orphans meanwhile."""
        while True:
            pid, status = os.wait()
            if self._process and pid == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                os.write(self._writing, b"\nend 0 0\n")
                return shell_code(self._process.returncode)

    def messages(self) -> Iterator[tuple[str, int, int]]:
        """Yield the event, rank and number of each MESSAGE, until the command has exited."""
        with open(self._reading, "rb", closefd=False) as pipe:
            for match in filter(None, map(MESSAGE.fullmatch, iter(lambda: pipe.readline(80), b""))):
                event, rank, number = match[1].decode(), int(match[2]), int(match[3])
                if event == "end":
                    return
                if event in ("adopt", "entered") and number:
                    processes.adopted.add(number)
                    self._entered = number
                    self._oom_kills.watch(number)
                if event == "exit":
                    self._oom_kills.poll()
                if event == "trap":
                    processes.spared.add(number)
                elif event == "adopt":
                    continue
                elif number or event != "start":  # a signal to process 0 would reach this one
                    yield event, rank, number

    def create_stop_file(self) -> bool:
        """Create the stop file, and return False if that should be retried.

        Every node creates it, so that none has to wait for NFS's cache to show it.
        """
        self.hooks.announce_stop()
        try:
            if path := self.config["given"].get("DISPATCH_STOP_FILE"):
                os.close(without_blocking(path, os.O_WRONLY | os.O_CREAT))
        except OSError:
            return False
        return True

    def kinds(self, number: int, workers: list[int], search: bool) -> list[Kind]:
        """List the kinds of the programs that `stop` would signal."""
        targets = self._targets(number, workers, search)
        return list(map(targets.kind, (*targets.workers, *targets.bystanders)))

    def stop(self, number: int, workers: list[int], search: bool, sequence: StopSequence) -> None:
        """Send the stop signal, and return when every process that may be saving has exited."""
        Stopping(self._targets(number, workers, search), sequence).run()

    def drain(self) -> None:
        """Wait up to DRAIN_TIMEOUT for a stopped command's remaining processes to exit."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        while processes.descendants() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)

    def forward(self, number: int, workers: list[int], search: bool) -> None:
        self._targets(number, workers, search).forward()

    def signal_all(self, number: int) -> None:
        processes.send(self._processes(), number)

    def end(self) -> None:
        """Kill every process of the task, wait until they are dead, and release the container."""
        processes.kill_all()
        self.meter.finish()
        self._container.leave()
        if self.config["entrance"]:
            with suppress(OSError):
                os.unlink(self._pipe)

    def run_exit_trap(self, code: int) -> None:
        """Run the setup's EXIT trap with `code` as the command's exit code. Call it after `end`."""
        if not processes.spared:
            return
        os.write(self._end_writing, b"%d\n" % code)
        deadline = time.monotonic() + TRAP_TIMEOUT
        while any(map(processes.stat, processes.spared)) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        processes.spared.clear()
        processes.kill_all()

    def dump_stacks(self, number: int, workers: list[int], search: bool) -> None:
        """Write py-spy's dump of each worker into the attempt's directory."""
        environment = self.command.environment()
        environment["PATH"] = f"{environment.get('PATH', '')}:{os.path.dirname(sys.executable)}"
        with suppress(OSError, subprocess.TimeoutExpired):
            stacks = []
            for pid in self._targets(number, workers, search).workers:
                argv = ("py-spy", "dump", "--pid", str(pid))
                done = subprocess.run(argv, env=environment, capture_output=True, timeout=10)
                stacks.append(done.stdout + done.stderr)
            os.makedirs(directory := self.config["stacks"], exist_ok=True)
            with open(os.path.join(directory, self.place.log[:-3] + "txt"), "wb") as file:
                file.write(b"\n".join(stacks))

    def is_out_of_memory(self) -> bool:
        """Return whether there was an OOM kill that the scheduler will not report."""
        return self._oom_kills.poll() or self._oom_kills.is_reported_in(self.tail(self.place.log))

    def tail(self, log: str) -> str:
        return tail(self._path(log))

    def copy_redirected_output(self, code: int) -> None:
        """Copy the end of a failed worker's own files to the task's log."""
        if self._redirections and (
            text := self._redirections.ends(code, self.tail(self.place.log))
        ):
            with suppress(OSError):
                os.write(self._log, text.encode(errors="replace"))

    def size(self, logs: Iterable[str]) -> int:
        """Return the bytes that the task has printed, to these logs and to files of its own."""
        paths = filter(os.path.exists, map(self._path, logs))
        elsewhere = self._redirections.size() if self._redirections else 0
        return sum(map(os.path.getsize, paths)) + elsewhere

    def save(self, report: Json) -> bool:
        """Write the task's report into the record, and return whether that succeeded."""
        name, directory = report_name(self.place.number), self.config["ends"]
        draft = os.path.join(directory, f".{name}")
        try:
            with open(draft, "w", opener=without_blocking) as file:
                json.dump(report, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, os.path.join(directory, name))
        except OSError:
            return False
        return True

    def _processes(self) -> list[int]:
        return processes.descendants()

    def _path(self, log: str) -> str:
        return os.path.join(self.config["logs"], log)

    def _targets(self, number: int, workers: list[int], search: bool) -> SignalTargets:
        return SignalTargets(number, workers, self._first_process() if search else 0)

    def _first_process(self) -> int:
        spawned = self._process.pid if self._process else 0
        return self._entered if self._entered in processes.adopted else spawned

    def _open_pipe(self) -> None:
        if not self.config["entrance"]:
            self._reading, self._writing = os.pipe()
            self._pipe = f"/proc/{os.getpid()}/fd/{self._writing}"
            return
        # A container may not look into this process.
        self._pipe = os.path.join(self.config["ends"], f".pipe-{self.place.number}")
        with suppress(FileNotFoundError):
            os.unlink(self._pipe)
        os.mkfifo(self._pipe, 0o600)
        self._reading = self._writing = os.open(self._pipe, os.O_RDWR)

    def _start_gate(self, master: str, script: str, key_name: str) -> None:
        """Start runtime/gate.py, which guards the server's port, with the API key on its stdin."""
        addresses = {master, self.place.node, *interfaces().values()} - {"127.0.0.1"}
        argv = [sys.executable, "-I", "-S", script, str(self.server_port), *addresses]
        reading, writing = os.pipe()
        os.write(writing, f"{self.command.environment()[key_name]}\n".encode())
        self._gate = self._spawn(argv, dict(os.environ), stdin=reading)

    def _check_health(self) -> None:
        argv = watch_shells(self.config, self.config["healthCheck"], os.devnull, on_host=True)
        check = self._spawn(argv, self.command.environment())
        try:
            code = check.wait(HEALTH_CHECK_TIMEOUT)
        except subprocess.TimeoutExpired:
            message = f"healthCheck did not finish in {HEALTH_CHECK_TIMEOUT}s"
            raise NotStartedError(message, "unhealthy") from None
        if code:
            message = f"healthCheck exited with code {code}{last_line(self.tail(self.place.log))}"
            raise NotStartedError(message, "unhealthy")

    def _spawn(
        self,
        argv: list[str],
        environment: dict[str, str],
        stdin: int = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout or self._log,
                stderr=stderr or self._log,
                env=environment,
                start_new_session=True,
                pass_fds=_mpi_sockets(),
            )
        except OSError as error:
            raise NotStartedError(f"{argv[0]} cannot be run: {error.strerror}") from None
        except ValueError as error:
            raise NotStartedError(f"{argv[0]} cannot be run: {error}") from None


def _mpi_sockets() -> list[int]:
    """List the descriptor on which MPI finds its peers, if srun has left one open."""
    number = os.environ.get("PMI_FD", "")
    return [int(number)] if number.isdecimal() and os.path.exists(f"/proc/self/fd/{number}") else []


def _hold_port() -> socket.socket:
    """Reserve a free TCP port, in such a way that a program with SO_REUSEADDR can bind it."""
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
