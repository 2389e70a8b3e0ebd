"""The process between the scheduler and one task's command.

It starts once for each task from a shared file system, so it is one file and imports little. The
main thread keeps the heartbeat and never touches that file system, whose stalls must not end
training. The others run the command and write the end report.
"""

import ctypes
import fcntl
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from threading import Event, Thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Order(IntEnum):
    WAIT = 0
    RUN = 1
    STOP = 2  # send the stop signal
    DUMP = 3  # save the workers' stacks
    KILL = 4
    LEAVE = 5


ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
PR_SET_CHILD_SUBREAPER = 36
SIOCGIFADDR = 0x8915
# Stands for the node's name in the words that enter an image.
THIS_NODE = "\0"
HEALTH_CHECK_LIMIT = 300
FIRST_CONTACT_LIMIT = 120
LATE_SIGNAL = 0.3
# So many nodes make a pass when the supervisor is lost: enough that one can, and no crowd.
RESCUERS = 3

PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited"
    r"|Dist(Network|Store)Error|RendezvousConnectionError|Watchdog caught collective"
    r"|Timed out waiting \d+ms for"
)
EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)* *([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
GPU_OUT_OF_MEMORY = re.compile(r"torch\.(cuda\.)?OutOfMemoryError|.*(CUDA|HIP).* out of memory")
ROOT_CAUSE = re.compile(r"Root Cause.*?rank *: (\d+).*?exitcode *: (-?\d+)", re.DOTALL)


class NotStartedError(Exception):
    def __init__(self, message: str, outcome: str = "not-started") -> None:
        super().__init__(message)
        self.outcome = outcome


# Processes


def children() -> dict[int, list[int]]:
    """The living children of every process."""
    tree: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        fields = about(int(name), "stat").rpartition(")")[2].split()
        # A zombie that still has threads has only lost its first one.
        if fields and (fields[0] != "Z" or fields[17] != "1"):
            tree.setdefault(int(fields[1]), []).append(int(name))
    return tree


def about(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


# The first process of an image. Under Pyxis it is not this process's descendant.
adopted: set[int] = set()


def descendants() -> list[int]:
    tree = children()
    adopted.intersection_update({pid for each in tree.values() for pid in each})
    found = [*tree.get(os.getpid(), []), *adopted]
    for pid in found:
        found += tree.get(pid, [])
    return found


def topmost(pid: int, wanted: Callable[[int], bool], tree: dict[int, list[int]]) -> list[int]:
    if wanted(pid):
        return [pid]
    return [found for child in tree.get(pid, []) for found in topmost(child, wanted, tree)]


def is_worker(pid: int) -> bool:
    return "\0TORCHELASTIC_RUN_ID=" in "\0" + about(pid, "environ")


def answers(pid: int, number: int) -> bool:
    """False for a shell with no trap, which would die and leave its program running."""
    caught = re.search(r"SigCgt:\s*(\w+)", about(pid, "status"))
    is_shell = os.path.basename(os.path.realpath(f"/proc/{pid}/exe")) in SHELLS
    return not is_shell or bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def tail(path: str, size: int = 8192) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def background(work: Callable[[], None]) -> Thread:
    thread = Thread(target=work, daemon=True)
    thread.start()
    return thread


# The network


def hold_port() -> socket.socket:
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def interface_to(address: str) -> str | None:
    """The one by which this node reaches an IPv4 host."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == own:
                    return name
    return None


# The task


class Task:
    """Runs the command. `changed` tells the heartbeat that there is something new to say."""

    def __init__(
        self, orders: "dict[str, Any]", changed: Callable[[], None], place: dict[str, str]
    ) -> None:
        self.orders, self.changed = orders, changed
        self.node, self.launcher_address = place["node"], place["launcher_address"]
        # A launcher counts within its own part. Each role has one task on a node.
        self.leads, self.node_rank = place["task"] == "0", int(place["node_rank"])
        self.number, self.local = orders["firstNode"] + int(place["task"]), int(place["local_task"])
        self.pod = orders["role"] and f"{orders['role']}-{self.node_rank}"
        self.stem = f"{self.pod}@{self.node}" if self.pod else self.node
        self.log = f"{self.stem}.task-{self.number}.log"
        self.stop_signal = signal.Signals[orders["stopSignal"]]
        self.torchrun = orders["torchrun"] or {}
        self.wraps = bool(self.torchrun.get("wrapsWorkers"))
        self.order, self.ordered = Order.WAIT, Event()
        # Set each time that the main thread, which handles the signals, has woken.
        self.woken = Event()
        self.masters: list[tuple[str, int]] = []
        self.secrets: dict[str, str] = {}
        # What has still to hand over to the command.
        self.stages = ["setup"] * bool(orders["setup"]) + ["the image"] * bool(orders["entrance"])
        # What turns this node's time into the supervisor's.
        self.clock_offset = 0.0
        self.pid = self.port = self.server_port = self.output = 0
        self.workers: dict[int, int] = {}
        self.logs = {self.log}
        self.ready = self.running = self.dumped = self.stopping = False
        self.problem = ""
        self.signalled_at: str | None = None
        self.failure: dict[str, Any] | None = None
        self.report: dict[str, Any] | None = None
        self._failure_to_retry: dict[str, Any] | None = None
        self._killed_a_worker = False
        self._port_holders: list[socket.socket] = []

    def now(self) -> str:
        moment = time.time() + self.clock_offset
        return time.strftime("%FT%T", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06}Z"

    def path(self, log: str) -> str:
        return os.path.join(self.orders["logs"], log)

    def run(self) -> None:
        message = ""
        try:
            with open(self.path(self.log), "ab") as log:
                self._prepare(log.fileno())
                self.ready = True
                self.changed()
                self.ordered.wait()
                runs = self.order is Order.RUN and not self.stopping
                outcome = self._run_command(log.fileno()) if runs else "killed"
        except NotStartedError as error:
            outcome, message = error.outcome, str(error)
        except OSError as error:
            outcome, message = "not-started", f"{error.filename}: {error.strerror}"
        if outcome != "exited-zero" and self.order >= Order.KILL and not self.ready:
            outcome, message = "killed", ""
        self._end_processes()
        self.report = {
            "task": self.number,
            "node": self.node,
            "outcome": outcome,
            "failure": self.failure,
            "message": message[:1000],
            "signalledAt": self.signalled_at,
        }
        self.changed()
        self.write_report()

    def write_report(self, **more: bool) -> None:
        """The supervisor hears it too, so a full disk loses nothing while the supervisor lives."""
        name = f"task-{self.number}.json"
        draft = os.path.join(self.orders["ends"], f".{name}")
        with suppress(OSError):
            with open(draft, "w") as file:
                json.dump({**(self.report or {}), **more}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, os.path.join(self.orders["ends"], name))

    def stop(self) -> None:
        """Send each worker the stop signal, once."""
        if self.stopping or self.report:
            return
        self.stopping = True
        finished = self.pid and not (self.running and (self.workers or len(self.logs) == 1))
        if not finished:
            self.signalled_at = self.now()
            self.ordered.set()
            self.forward(self.stop_signal)

    def forward(self, number: int) -> None:
        recipients = self._recipients(number)
        background(lambda: send(recipients(), number))

    def dump_stacks(self) -> None:
        environment = self._environment()
        environment["PATH"] = f"{environment.get('PATH', '')}:{os.path.dirname(sys.executable)}"
        with suppress(OSError, subprocess.TimeoutExpired):
            stacks = []
            for pid in self._recipients(self.stop_signal)():
                argv = ("py-spy", "dump", "--pid", str(pid))
                done = subprocess.run(argv, env=environment, capture_output=True, timeout=10)
                stacks.append(done.stdout + done.stderr)
            os.makedirs(self.orders["stacks"], exist_ok=True)
            with open(os.path.join(self.orders["stacks"], self.log[:-3] + "txt"), "wb") as file:
                file.write(b"\n".join(stacks))
        self.dumped = True
        self.changed()

    def _recipients(self, number: int) -> Callable[[], list[int]]:
        """Who the workers are is fixed now. Finding them can block, so that is left for later."""
        known, pid = list(self.workers.values()), self.pid if self.running else 0

        def find() -> list[int]:
            tree, roots = children(), known
            if pid and (self.stages or not self.wraps):
                first = next(iter(adopted), pid)
                roots = topmost(first, is_worker, tree) or [first]
            below = (topmost(root, lambda p: answers(p, number), tree) or [root] for root in roots)
            return [found for each in below for found in each]

        return find

    def settle_in(self) -> None:
        try:
            os.chdir(self.orders["workDir"])
        except OSError as error:
            raise NotStartedError(f"workDir {self.orders['workDir']}: {error.strerror}") from None
        if self.orders["secrets"]:
            with open(self.orders["secrets"]) as file:
                self.secrets = json.load(file)

    def _prepare(self, log: int) -> None:
        self.settle_in()
        if (checkpoint := self.orders["checkpoint"] or "").startswith("/"):
            os.makedirs(checkpoint, exist_ok=True)
        if self.orders["healthCheck"] and self.local == 0:
            self._check_health(log)
        if self.leads or self.orders["serves"]:
            self._port_holders = [hold_port(), hold_port()]
            self.port, self.server_port = (each.getsockname()[1] for each in self._port_holders)

    def _check_health(self, log: int) -> None:
        check = self._spawn(self.orders["healthCheck"], self._environment(), log)
        try:
            code = check.wait(HEALTH_CHECK_LIMIT)
        except subprocess.TimeoutExpired:
            message = f"healthCheck did not finish in {HEALTH_CHECK_LIMIT}s"
            raise NotStartedError(message, "unhealthy") from None
        if code:
            message = f"healthCheck exited with code {code}{self._last_line()}"
            raise NotStartedError(message, "unhealthy")

    def _last_line(self) -> str:
        lines = tail(self.path(self.log)).strip().splitlines()
        return f": {lines[-1]}" if lines else ""

    def _environment(self) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
        # A task inherits the HOSTNAME of the job's first node, and bash would keep that.
        own |= {"PWD": self.orders["workDir"], "HOSTNAME": socket.gethostname()}
        return {**own, **self.orders["inherited"], **self._given()}

    def _given(self) -> dict[str, str]:
        pod = {"DISPATCH_ROLE": self.orders["role"], "DISPATCH_REPLICA": str(self.node_rank)}
        return {**self.secrets, **self.orders["given"], **(pod if self.pod else {})}

    def _wiring(self) -> dict[str, str]:
        """The ranks count through the whole job, and torchrun's within one role."""
        orders, (address, port) = self.orders, self.masters[0]
        tasks, wiring = orders["tasksPerNode"], {"MASTER_ADDR": address, "MASTER_PORT": port}
        wiring["NODE_RANK"] = orders["firstNode"] + self.node_rank
        if not self.torchrun:
            wiring |= {"RANK": self.number, "WORLD_SIZE": orders["tasks"]}
            wiring |= {"LOCAL_RANK": self.local, "LOCAL_WORLD_SIZE": tasks}
        if orders["serves"]:
            wiring |= {"PORT": self.server_port, "LWS_LEADER_ADDRESS": address}
            wiring |= {"LWS_WORKER_INDEX": self.node_rank, "LWS_GROUP_SIZE": orders["nodes"]}
            if orders["nodes"] > 1 and (interface := interface_to(address)):
                names = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"} - orders["inherited"].keys()
                wiring |= dict.fromkeys(names, interface)
        if tasks == 1:
            address, port = self.masters[orders["part"]]
            wiring |= {"PET_NNODES": orders["nodes"], "PET_NODE_RANK": self.node_rank}
            wiring |= {"PET_MASTER_ADDR": address, "PET_MASTER_PORT": port}
            wiring["PET_NPROC_PER_NODE"] = orders["workersPerNode"]
            if self.wraps and not self.torchrun["restarts"]:
                # Where the scheduler signals torchrun itself, it must not cut a save short.
                wiring["PET_SHUTDOWN_TIMEOUT"] = 86400
            if ":" in address or self.torchrun.get("c10d"):
                host = f"[{address}]" if ":" in address else address
                wiring["PET_RDZV_ENDPOINT"] = f"{host}:{port}"
            if self.torchrun.get("c10d"):
                wiring["PET_RDZV_ID"] = os.path.basename(os.path.dirname(orders["logs"]))
                wiring["PET_RDZV_CONF"] = f"is_host={int(self.leads)}"
                if self.leads:
                    wiring["PET_LOCAL_ADDR"] = address
        return {name: str(value) for name, value in wiring.items()}

    def _spawn(self, argv: list[str], env: dict[str, str], log: int) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise NotStartedError(f"{argv[0]} cannot be run: {error.strerror}") from None

    def _command(self, pipe: str) -> tuple[list[str], dict[str, str]]:
        argv, wiring = list(self.orders["command"]), self._wiring()
        if not self.wraps:
            return self.dress(argv, wiring, pipe)
        python, wrapping = self._given().get("PYTHON_EXEC", "parent"), {}
        if self.torchrun["programAt"] is None:
            wrapping["PYTHON_EXEC"] = self.orders["worker"]
        else:
            argv.insert(self.torchrun["programAt"], self.orders["worker"])
            python = ""
        wrapping["DISPATCH_WORKER_PYTHON"] = python
        wrapping["DISPATCH_WORKER_PIPE"] = pipe
        wrapping["DISPATCH_WORKER_LOGS"] = self.path(self.stem)
        wrapping["DISPATCH_WORKER_RESTARTS"] = "yes" if self.torchrun["restarts"] else ""
        return self.dress(argv, wiring, pipe, **wrapping)

    def dress(
        self, argv: list[str], wiring: dict[str, str], pipe: str, **wrapping: str
    ) -> tuple[list[str], dict[str, str]]:
        """Put the setup and the image before a command. Each says on `pipe` that it is through."""
        meant = wiring | self._given() | wrapping
        environment = self._environment() | meant
        if entrance := self.orders["entrance"]:
            argv = [word.replace(THIS_NODE, self.node) for word in entrance] + argv
            for at, (name, value) in enumerate(meant.items()):
                environment[f"DISPATCH_ENTER_{at}"] = f"{name}={value}"
            environment |= {"DISPATCH_ENTER_PIPE": pipe, "DISPATCH_ENTER_SHIM": str(os.getpid())}
            environment["PATH"] = self.orders["inherited"].get("PATH", os.defpath)
        if setup := self.orders["setup"]:
            # The command is kept aside, since a sourced script would take it for its arguments.
            lines = ['__pipe=$1 __command=("${@:2}"); set --; set -e', *setup]
            lines += ['type -- "$__command" >/dev/null', 'echo set-up 0 0 >"$__pipe"']
            lines += ['exec -- "${__command[@]}"']
            argv = ["/bin/bash", "-c", "\n".join(lines), "setup", pipe, *argv]
        return argv, environment

    def _run_command(self, log: int) -> str:
        if not self.torchrun:  # torch can bind a port that is held so, and others may not
            for holder in self._port_holders:
                holder.close()
        reading, writing, pipe = self._open_pipe()
        try:
            process = self._spawn(*self._command(pipe), log)
            self.pid, self.running = process.pid, True
            if self.signalled_at and not self.wraps:
                self.forward(self.stop_signal)
            listener = background(lambda: self._listen(reading))
            if self.orders["watchOutput"]:
                background(self._watch_output)
            process.returncode = status = self._wait()
            code = 128 - status if status < 0 else status
            if not self.wraps:
                self._await_late_signal(code)
        finally:
            with suppress(OSError):
                os.unlink(pipe)
        os.write(writing, b"end 0 0\n")
        listener.join()
        self.running = False
        return self._outcome(code)

    def _open_pipe(self) -> tuple[int, int, str]:
        if not self.orders["entrance"]:
            reading, writing = os.pipe()
            return reading, writing, f"/proc/{os.getpid()}/fd/{writing}"
        # A container may not look into this process.
        os.mkfifo(path := os.path.join(self.orders["ends"], f".pipe-{self.number}"), 0o600)
        return os.open(path, os.O_RDWR), os.open(path, os.O_RDWR), path

    def _wait(self) -> int:
        """Orphans come to this process, and are reaped on the way."""
        while True:
            pid, status = os.wait()
            if pid == self.pid:
                return os.waitstatus_to_exitcode(status)

    def _await_late_signal(self, code: int) -> None:
        """A scheduler that signals every process reaches this one last. A worker that has saved
        and left by then must not pass for one that had finished."""
        if code in (0, 128 + signal.SIGTERM) and not self.stopping:
            time.sleep(LATE_SIGNAL)
            # On a node that stalled meanwhile, the signal may have come and not been handled.
            self.woken.clear()
            self.changed()
            self.woken.wait()

    def _outcome(self, code: int) -> str:
        if code and self.order >= Order.KILL and not self.failure and not self.problem:
            return "killed"
        if self.stages and not self.signalled_at:
            raise NotStartedError(f"{self.stages[0]} exited with code {code}{self._last_line()}")
        if self.problem:
            raise NotStartedError(self.problem)
        if code and not self.failure:
            self.failure = self._failure_to_retry or self._failed(self.number, code, self.log)
        # A worker that never said how it ended did not succeed, whatever torchrun was told.
        unfinished = self.workers or self._killed_a_worker
        return "failed" if self.failure else "killed" if unfinished else "exited-zero"

    def _listen(self, pipe: int) -> None:
        with open(pipe) as lines:
            for line in lines:
                word, rank, number = line.split()
                log = f"{self.stem}.rank-{rank}.log"
                if word == "end":
                    return
                if word in ("set-up", "entered"):
                    self.stages = self.stages[1:]
                    adopted.update(filter(None, [int(number)]))
                elif word == "absent":
                    self.problem = "the workers' program cannot be found"
                elif word == "start":
                    self.workers[int(rank)], self._failure_to_retry = int(number), None
                    self.logs = self.logs | {log}
                    if self.signalled_at:
                        send([int(number)], self.stop_signal)
                else:
                    self._worker_ended(int(rank), int(number), log)

    def _worker_ended(self, rank: int, code: int, log: str) -> None:
        if code or len(self.workers) == 1:
            self._await_late_signal(code)
        self.workers.pop(rank, None)
        if not code:
            return
        if self.order >= Order.KILL and code == 128 + signal.SIGKILL:
            self._killed_a_worker = True
            return
        failure = self._failed(rank, code, log)
        if self.torchrun["restarts"]:
            self._failure_to_retry = self._failure_to_retry or failure
        elif not self.failure or (self.failure["followsPeer"] and not failure["followsPeer"]):
            self.failure = failure
            self.changed()

    def _failed(self, rank: int, code: int, log: str) -> "dict[str, Any]":
        at, text = self.now(), tail(self.path(log))
        if code == 1 and (blamed := ROOT_CAUSE.search(text)):
            rank, code = int(blamed[1]), int(blamed[2])
            code = 128 - code if code < 0 else code
        errors = [each for each in EXCEPTION.findall(text) if "ChildFailedError" not in each]
        raised = code in (1, 128 + signal.SIGABRT)
        out_of_memory = bool(raised and errors and GPU_OUT_OF_MEMORY.match(errors[-1]))
        return {
            "node": self.node,
            "rank": rank,
            "exitCode": code,
            "at": at,
            "log": log,
            "pod": self.pod,
            "followsPeer": bool(raised and not out_of_memory and PEER_ERROR.search(text)),
            "gpuOutOfMemory": out_of_memory,
        }

    def _watch_output(self) -> None:
        while self.running:
            with suppress(OSError):
                self.output = sum(os.stat(self.path(log)).st_size for log in self.logs)
            time.sleep(min(self.orders["timeout"] / 20, 1))

    def _end_processes(self) -> None:
        pause = 0.005
        while pids := descendants():
            send(pids, signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 2, 1)


# The heartbeat


class Heartbeat:
    def __init__(self, orders: "dict[str, Any]") -> None:
        self.orders, self.timeout = orders, float(orders["timeout"])
        self.bell, rope = os.pipe()
        os.set_blocking(rope, False)
        place = {key: os.environ.get(name, "") for key, name in orders["variables"].items()}
        self.task = Task(orders, lambda: self._ring(rope), place)
        supervisor, self.via = orders["supervisor"], self.task.launcher_address
        remote = self.task.node != supervisor["node"]
        if not self.via or (remote and self.via.startswith(("127.", "::1"))):
            self.via = supervisor["host"]
        family, _, _, _, address = socket.getaddrinfo(self.via, supervisor["port"])[0]
        self.address: tuple[object, ...] = address
        self.socket = socket.socket(family, socket.SOCK_DGRAM)
        self.lease_end = time.monotonic() + max(self.timeout, FIRST_CONTACT_LIMIT)
        self.heard = self.terminated = self.orphaned = False
        self.frozen_at: float | None = None
        signal.set_wakeup_fd(rope, warn_on_full_buffer=False)
        for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, self.task.stop_signal):
            signal.signal(number, self._signalled)

    def keep(self) -> None:
        """Until the task has reported, and the supervisor has let it go or is gone."""
        task, runner = self.task, background(self.task.run)
        next_beat, reported_at = 0.0, None
        while True:
            now = time.monotonic()
            if task.order >= Order.KILL and not task.report:
                send(descendants(), signal.SIGKILL)
            self._check_lease(now)
            if now >= next_beat:
                self._beat(now)
                urgent = task.order is not Order.RUN or task.report or self.frozen_at
                next_beat = now + min(self.timeout / 10, 0.25 if urgent else self.timeout)
            if task.report:
                reported_at = reported_at or now
                unheeded = self.terminated and now - reported_at > 2
                if task.order is Order.LEAVE or self.orphaned or unheeded:
                    runner.join(self.timeout)
                    return
            until = min(next_beat, self.lease_end) if self.lease_end > now else next_beat
            ready = select.select([self.socket.fileno(), self.bell], [], [], until - now)[0]
            if time.monotonic() - until > self.timeout / 2:
                self._resumed()
            if self.bell in ready:
                os.read(self.bell, 4096)
                next_beat = 0
            if self.socket.fileno() in ready:
                self._hear()
            task.woken.set()

    def _ring(self, rope: int) -> None:
        with suppress(BlockingIOError):
            os.write(rope, b"\0")

    def _signalled(self, number: int, frame: object) -> None:
        self.terminated |= number in ENDING_SIGNALS
        if number in ENDING_SIGNALS or number == self.task.stop_signal:
            self.task.stop()
        else:
            self.task.forward(number)

    def _beat(self, now: float) -> None:
        task = self.task
        beat = {
            "secret": self.orders["secret"],
            "task": task.number,
            "node": task.node,
            "sent": now,
            "lease": self.lease_end - now if self.orders["leased"] else self.timeout,
            "via": self.via,
            "port": task.port,
            "serverPort": task.server_port,
            "output": task.output,
            "ready": task.ready,
            "signalled": task.signalled_at is not None,
            "dumped": task.dumped,
            "failure": task.failure,
            "report": task.report,
        }
        with suppress(OSError):
            self.socket.sendto(json.dumps(beat).encode(), socket.MSG_DONTWAIT, self.address)

    def _hear(self) -> None:
        with suppress(OSError, ValueError, TypeError, LookupError):
            answer = json.loads(self.socket.recv(4096, socket.MSG_DONTWAIT))
            if answer["secret"] == self.orders["secret"] and not self.orphaned:
                self._obey(answer)

    def _obey(self, answer: "dict[str, Any]") -> None:
        task, order, lease_end = self.task, Order(answer["order"]), answer["sent"] + self.timeout
        if not self.heard or time.monotonic() - answer["sent"] < 0.1:
            task.clock_offset = answer["now"] - time.time()
        self.lease_end = max(self.lease_end, lease_end) if self.heard else lease_end
        self.heard = True
        if self.frozen_at and answer["sent"] >= self.frozen_at and not answer["doubt"]:
            self.frozen_at = None
            send(descendants(), signal.SIGCONT)
        if order <= task.order:
            return
        task.masters, task.order = answer["masters"], order
        if order is Order.STOP:
            task.stop()
        elif order is Order.DUMP:
            background(task.dump_stacks)
        task.ordered.set()

    def _resumed(self) -> None:
        """This process was paused, perhaps with its whole job. Nothing runs until that is clear."""
        self.lease_end = max(self.lease_end, time.monotonic() + self.timeout)
        if self.orders["leased"] and not self.frozen_at:
            self.frozen_at = time.monotonic()
            send(descendants(), signal.SIGSTOP)

    def _check_lease(self, now: float) -> None:
        task = self.task
        if now >= self.lease_end and (self.orders["leased"] or not task.running):
            self.orphaned, task.order = True, max(task.order, Order.KILL)
            send(descendants(), signal.SIGKILL)
            task.ordered.set()


def main(path: str) -> int:
    with open(path) as file:
        orders = json.load(file)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    heartbeat = Heartbeat(orders)
    heartbeat.keep()
    task = heartbeat.task
    if not heartbeat.heard:
        print(f"no answer by UDP from the supervisor at {heartbeat.via}", file=sys.stderr)
        return 1
    if heartbeat.orphaned:
        task.write_report(orphaned=True)
        if task.local == 0 and task.node_rank < RESCUERS:
            # What used to take this process's output went with the supervisor.
            path = os.path.join(os.path.dirname(orders["logs"]), f"rescue.{task.node}.log")
            with suppress(OSError), open(path, "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            os.execv(orders["rescue"][0], orders["rescue"])
        return 0
    if task.failure:
        return int(task.failure["exitCode"])
    return int(task.report is None or task.report["outcome"] not in ("exited-zero", "killed"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
