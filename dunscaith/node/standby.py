"""Keeps the next attempt's interpreters waiting on one node, in a step beside the tasks'.

There is a standby for each task, and it serves once. That task's shim calls it, and holds the line
for as long as it lives. When the line is dead, so is everything that the standby has started.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.command import Command
from dunscaith.node.container import SharedContainer
from dunscaith.node.failure import NotStartedError, last_line
from dunscaith.node.machine import ENDING_SIGNALS
from dunscaith.node.protocol import Place
from dunscaith.node.warm_start import address_of, dial, is_own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

GLANCE = 0.5
# Runs the Python of the program that is named first, which may be in an image.
ITS_PYTHON = """
program=$(command -v "$1") || { echo "$1 cannot be found"; exit 127; }
shift
read -r line <"$program"
case $line in '#!'*python*) exec ${line#??} "$@" ;; esac
exec "${program%/*}/python" "$@"
"""


def stand_by(config: Config, node: str) -> int:
    """The exit code is 0, since the scheduler would take any other for the job's failure."""
    nodes, each = config["standby"]["nodes"], config["tasksPerNode"]
    rank = nodes.index(node) if node in nodes else 0
    for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)
    children = []
    for local in range(each):
        if each == 1 or not (child := os.fork()):
            Standby(config, Place(config, node, rank, rank * each + local, local)).run()
            return 0
        children.append(child)
    for child in children:  # the step lasts as long as this process, to which orphans come too
        os.waitpid(child, 0)
    return 0


class Standby:
    def __init__(self, config: Config, place: Place) -> None:
        self.config, self.place, self.terms = config, place, config["standby"]
        self.address = f"dunscaith-{os.urandom(16).hex()}-"
        self._process: subprocess.Popen[bytes] | None = None
        self._problem, self._terminated = "", False
        self._container = SharedContainer(config, place.node)

    def run(self) -> None:
        processes.adopt_orphans()
        for number in ENDING_SIGNALS:
            signal.signal(number, self._signalled)
        try:
            with self._listen() as listener:
                line = self._await_call(listener)
            if line:
                self._serve(line)
        finally:
            processes.end_all()
            self._container.leave()

    def _signalled(self, number: int, frame: object) -> None:
        self._terminated = True

    def _listen(self) -> socket.socket:
        """One that no attempt has called, as on a spare, leaves when it hears nothing."""
        address, listener = address_of(self.config, self.place), socket.socket(socket.AF_UNIX)
        with suppress(OSError), dial(address) as earlier:
            earlier.shutdown(socket.SHUT_WR)
            earlier.recv(1)
        listener.bind(address)
        listener.listen()
        return listener

    def _await_call(self, listener: socket.socket) -> socket.socket | None:
        """The end of its standard input says that no attempt will follow."""
        while not self._terminated:
            if not (self._process or self._problem):
                self._start()
            if 0 in (ready := select.select([0, listener.fileno()], [], [], GLANCE)[0]):
                break
            if ready and is_own(line := listener.accept()[0]):
                return line
        return None

    def _serve(self, line: socket.socket) -> None:
        with suppress(OSError, ValueError), line.makefile() as questions:
            reason = self._obstacle(json.loads(questions.readline()))
            answer = {"cold": reason} if reason else {"address": self.address, "pid": os.getpid()}
            line.sendall(json.dumps(answer).encode() + b"\n")
            while self._process and not reason and not select.select([line], [], [], GLANCE)[0]:
                if self._process.poll():  # it was refused the go, so its workers will get none
                    processes.end_all()

    def _obstacle(self, revision: str) -> str:
        if revision != self.config["preload"]["revision"]:
            return "the job has been changed since its imports"
        if self._process is None:
            return self._problem or "its imports had not begun"
        if self._process.poll() is None or not self._process.stdout:
            return ""
        os.set_blocking(self._process.stdout.fileno(), False)
        said = (self._process.stdout.read() or b"").decode(errors="replace")
        return f"the waiting process has died{last_line(said)[:300]}"

    def _start(self) -> None:
        """As the running attempt's command was started, but for the lines of its setup."""
        if (set_up := self._read_setup()) is None:
            return
        command = Command(self.config | {"setup": []}, self.place)
        try:
            command.read_secrets()
            command.enter_work_dir()
            self._container.join(command.environment())
            argv, environment = command.build(self.terms["masters"], 0, os.devnull)
            changed = environment | set_up["variables"]
            environment = {name: value for name, value in changed.items() if value is not None}
            inside = len(self.config["entrance"])
            self._process = process = subprocess.Popen(
                argv[:inside] + self._python(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=set_up["cwd"],
                start_new_session=True,
            )
            orders = self._orders(argv[inside:]) | {"outside": environment if inside else None}
            with suppress(BrokenPipeError), process.stdin or open(os.devnull, "wb") as stdin:
                stdin.write(json.dumps(orders).encode())
        except (NotStartedError, OSError) as error:
            self._problem = f"no process could be started: {error}"

    def _read_setup(self) -> Json | None:
        """None until the running attempt is through it. A spare goes by the first node."""
        if not self.config["setup"]:
            return {"variables": {}, "cwd": "."}
        try:
            with open(f"{self.config['preload']['setUp']}{self.place.number}.json") as file:
                return dict(json.load(file))
        except (OSError, ValueError):
            return None

    def _python(self) -> list[str]:
        own, script = self.terms["command"], self.terms["waiting"]
        if own["program"]:
            return [own["program"], *own["flags"], script]
        return ["/bin/sh", "-c", ITS_PYTHON, "preload", own["script"], script]

    def _orders(self, argv: list[str]) -> Json:
        terms, own = self.terms, self.terms["command"]
        orders = {"yields": terms["yields"], "workers": [], "isCommand": False}
        # With --no-python, worker.sh is one more.
        count = len(own["arguments"]) + len(argv) - len(self.config["command"])
        first = own | orders | {"address": self.address, "arguments": argv[len(argv) - count :]}
        if not terms["worker"]:
            return dict(first, modules=terms["modules"])
        each = terms["worker"] | orders | {"modules": terms["modules"]}
        workers = [each | self._of_worker(local) for local in range(self.config["workersPerNode"])]
        launcher = {"modules": ["torch.distributed.run"], "isCommand": not own["program"]}
        return dict(first | launcher, workers=workers)

    def _of_worker(self, local: int) -> Json:
        count, node = self.config["workersPerNode"], self.place.node_rank
        ranks = {"RANK": node * count + local, "LOCAL_RANK": local, "GROUP_RANK": node}
        ranks |= {"WORLD_SIZE": count * self.config["nodes"], "LOCAL_WORLD_SIZE": count}
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        return {
            "address": f"{self.address}{local}",
            "program": self.terms["worker"]["program"] or self.config["given"].get("PYTHON_EXEC"),
            "variables": {name: str(value) for name, value in ranks.items()},
            "defaults": defaults | ({"OMP_NUM_THREADS": "1"} if count > 1 else {}),
        }
