"""A task's processes and files on this node, which the simulation replaces with its own."""

from __future__ import annotations

import errno
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.command import Command, interfaces
from dunscaith.node.container import SharedContainer
from dunscaith.node.failure import LONG_TAIL, NotStartedError, last_line, root_cause, shell_code
from dunscaith.node.memory import MemoryKills
from dunscaith.node.protocol import Place, report_name
from dunscaith.node.redirections import Redirections
from dunscaith.node.shell import watch_shells
from dunscaith.node.signal_targets import GLANCE, Route
from dunscaith.node.stop_sequence import Kind, Turns
from dunscaith.node.stopping import Stopping
from dunscaith.node.warm_start import WarmStart

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# All in seconds.
HEALTH_CHECK_LIMIT = 300
# For the setup's EXIT trap, and for the far ends of pipes once the workers have left.
TRAP_LIMIT, DRAIN_LIMIT = 60, 1
# What a shared file system says while it is read-only, full or away.
OUTAGES = (
    *(errno.EROFS, errno.ENOSPC, errno.EDQUOT),
    *(errno.ENOENT, errno.ESTALE, errno.EIO, errno.ENOTCONN),
)
# A line from a script around the command: a word, a rank, and a process id or an exit code.
MESSAGE = re.compile(rb"(set-up|trap|adopt|entered|absent|start|exit|end) (\d{1,9}) (\d{1,9})\n")


class Program:
    def __init__(self, config: Config, place: Place) -> None:
        warm = WarmStart(config, place) if "preload" in config else None
        self.config, self.place, self.command = config, place, Command(config, place, warm)
        self._container, self._kills = SharedContainer(config, place.node), MemoryKills()
        # The command's first process, where that is not the one which was started here.
        self._entered = 0
        # Two that are free, where the workers meet and where a server listens.
        self.port = self.server_port = 0
        self._port_holders: list[socket.socket] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._gate: subprocess.Popen[bytes] | None = None
        self._log = self._reading = self._writing = -1
        self._pipe = ""
        self._redirections: Redirections | None = None
        self._end_writing = -1

    def open(self) -> bool:
        """Open all that lies in the record root. False while that is out of order."""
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
        self.command.enter_work_dir()
        if (checkpoint := self.config["checkpoint"] or "").startswith("/"):
            os.makedirs(checkpoint, exist_ok=True)
        if self.config["healthCheck"] and self.place.local == 0:
            self._check_health()
        self._container.join(self.command.environment())
        if self.place.leads or self.config["serves"]:
            self._port_holders = [_hold_port(), _hold_port()]
            self.port, self.server_port = (each.getsockname()[1] for each in self._port_holders)

    def start(self, masters: list[tuple[str, int]]) -> None:
        if not self.config["torchrun"]:  # torch can bind a port that is held so, and others may not
            for holder in self._port_holders:
                holder.close()
        if self.config["setup"]:
            reading, self._end_writing = os.pipe()
            self.command.end_pipe = f"/proc/{os.getpid()}/fd/{reading}"
        self._redirections = Redirections(os.fstat(self._log))
        self._process = self._spawn(*self.command.build(masters, self.server_port, self._pipe))
        if self.place.leads and (gate := self.config["gate"]):
            self._start_gate(masters[0][0], *gate)
        terms = (self._process.pid, self._first_process, self.config["stallAfter"])
        Thread(target=self._redirections.follow, args=terms, daemon=True).start()

    def wait(self) -> int:
        """The command's exit code. Orphans come to this process, and are reaped on the way."""
        while True:
            pid, status = os.wait()
            if self._process and pid == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                os.write(self._writing, b"\nend 0 0\n")
                return shell_code(self._process.returncode)

    def messages(self) -> Iterator[tuple[str, int, int]]:
        """What the scripts around the command say, until it has exited."""
        with open(self._reading, "rb", closefd=False) as pipe:
            for match in filter(None, map(MESSAGE.fullmatch, iter(lambda: pipe.readline(80), b""))):
                word, rank, number = match[1].decode(), int(match[2]), int(match[3])
                if word == "end":
                    return
                if word in ("adopt", "entered") and number:
                    processes.adopted.add(number)
                    self._entered = number
                    self._kills.follow(number)
                if word == "exit":
                    self._kills.look()
                if word == "trap":
                    processes.spared.add(number)
                elif word == "adopt":
                    continue
                elif number or word != "start":  # a signal to process 0 would reach this one
                    yield word, rank, number

    def create_stop_file(self) -> bool:
        """False if that is worth another try. Each node does it, so that none waits for a cache."""
        try:
            if path := self.config["given"].get("DISPATCH_STOP_FILE"):
                os.close(_without_blocking(path, os.O_WRONLY | os.O_CREAT))
        except OSError:
            return False
        return True

    def kinds(self, number: int, workers: list[int], search: bool) -> list[Kind]:
        """List the kinds of the programs that `stop` would signal."""
        route = self._route(number, workers, search)
        return list(map(route.kind, (*route.workers, *route.bystanders)))

    def stop(self, number: int, workers: list[int], search: bool, turns: Turns) -> None:
        """These workers or, with `search`, those that are found under the command.

        Returns when all who may be saving have left.
        """
        Stopping(self._route(number, workers, search), turns).run()

    def drain(self) -> None:
        """Give what is left of a stopped command a moment to end by itself."""
        limit = time.monotonic() + DRAIN_LIMIT
        while processes.descendants() and time.monotonic() < limit:
            time.sleep(GLANCE)

    def forward(self, number: int, workers: list[int], search: bool) -> None:
        self._route(number, workers, search).forward()

    def signal_all(self, number: int) -> None:
        processes.send(processes.descendants(), number)

    def end(self) -> None:
        """Returns when every process is dead."""
        processes.end_all()
        self._container.leave()
        if self.config["entrance"]:
            with suppress(OSError):
                os.unlink(self._pipe)

    def run_exit_trap(self, code: int) -> None:
        """After `end`. The setup's trap sees this as the command's exit code."""
        if not processes.spared:
            return
        os.write(self._end_writing, b"%d\n" % code)
        limit = time.monotonic() + TRAP_LIMIT
        while any(map(processes.stat, processes.spared)) and time.monotonic() < limit:
            time.sleep(GLANCE)
        processes.spared.clear()
        processes.end_all()

    def dump_stacks(self, number: int, workers: list[int], search: bool) -> None:
        """Of the processes that would get this signal."""
        environment = self.command.environment()
        environment["PATH"] = f"{environment.get('PATH', '')}:{os.path.dirname(sys.executable)}"
        with suppress(OSError, subprocess.TimeoutExpired):
            stacks = []
            for pid in self._route(number, workers, search).workers:
                argv = ("py-spy", "dump", "--pid", str(pid))
                done = subprocess.run(argv, env=environment, capture_output=True, timeout=10)
                stacks.append(done.stdout + done.stderr)
            os.makedirs(directory := self.config["stacks"], exist_ok=True)
            with open(os.path.join(directory, self.place.log[:-3] + "txt"), "wb") as file:
                file.write(b"\n".join(stacks))

    def is_out_of_memory(self) -> bool:
        """In a way that the scheduler will not report."""
        return self._kills.look() or self._kills.is_told_in(self.tail(self.place.log))

    def tail(self, log: str) -> str:
        return tail(self._path(log))

    def copy_redirected_output(self, code: int) -> None:
        """Copy the end of a failed worker's own files to the task's log."""
        blamed = root_cause(code, self.tail(self.place.log))
        for name in self._redirections.names(blamed and blamed[0]) if self._redirections else ():
            with suppress(OSError):
                text = f"dunscaith: the end of {name}:\n{tail(name, LONG_TAIL // 4)}"
                os.write(self._log, text.encode(errors="replace"))

    def size(self, logs: Iterable[str]) -> int:
        """Of all that the task has printed."""
        paths = filter(os.path.exists, map(self._path, logs))
        elsewhere = self._redirections.size() if self._redirections else 0
        return sum(map(os.path.getsize, paths)) + elsewhere

    def save(self, report: Json) -> bool:
        """False if the report could not be written."""
        name, directory = report_name(self.place.number), self.config["ends"]
        draft = os.path.join(directory, f".{name}")
        try:
            with open(draft, "w", opener=_without_blocking) as file:
                json.dump(report, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, os.path.join(directory, name))
        except OSError:
            return False
        return True

    def _path(self, log: str) -> str:
        return os.path.join(self.config["logs"], log)

    def _route(self, number: int, workers: list[int], search: bool) -> Route:
        return Route(number, workers, self._first_process() if search else 0)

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
        addresses = {master, self.place.node, *interfaces().values()} - {"127.0.0.1"}
        argv = [sys.executable, "-I", "-S", script, str(self.server_port), *addresses]
        reading, writing = os.pipe()
        os.write(writing, f"{self.command.environment()[key_name]}\n".encode())
        self._gate = self._spawn(argv, dict(os.environ), stdin=reading)

    def _check_health(self) -> None:
        argv = watch_shells(self.config, self.config["healthCheck"], os.devnull, on_host=True)
        check = self._spawn(argv, self.command.environment())
        try:
            code = check.wait(HEALTH_CHECK_LIMIT)
        except subprocess.TimeoutExpired:
            message = f"healthCheck did not finish in {HEALTH_CHECK_LIMIT}s"
            raise NotStartedError(message, "unhealthy") from None
        if code:
            message = f"healthCheck exited with code {code}{last_line(self.tail(self.place.log))}"
            raise NotStartedError(message, "unhealthy")

    def _spawn(
        self, argv: list[str], environment: dict[str, str], stdin: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,
                pass_fds=_mpi_sockets(),
            )
        except OSError as error:
            raise NotStartedError(f"{argv[0]} cannot be run: {error.strerror}") from None
        except ValueError as error:
            raise NotStartedError(f"{argv[0]} cannot be run: {error}") from None


def tail(path: str, size: int = LONG_TAIL) -> str:
    try:
        with open(path, "rb", opener=_without_blocking) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def _mpi_sockets() -> list[int]:
    """The one on which an MPI library finds its peers, if the launcher has left it open."""
    number = os.environ.get("PMI_FD", "")
    return [int(number)] if number.isdecimal() and os.path.exists(f"/proc/self/fd/{number}") else []


def _without_blocking(path: str, flags: int) -> int:
    """A FIFO in a file's place would otherwise never open."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def _hold_port() -> socket.socket:
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
