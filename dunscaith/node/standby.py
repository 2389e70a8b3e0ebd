"""Keeps the next attempt's interpreters waiting on one node, in a step beside the tasks'.

There is a standby for each task, and it serves once. That task's next shim connects to it, and
stays connected for as long as it lives. When the connection closes, the standby kills everything
that it has started.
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
from dunscaith.node.warm_start import address_of, connect, is_same_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

POLL_INTERVAL = 0.5
# Runs the Python of the program that is named first, which may be in an image.
FIND_PYTHON = """
program=$(command -v "$1") || { echo "$1 cannot be found"; exit 127; }
shift
read -r line <"$program"
case $line in '#!'*python*) exec ${line#??} "$@" ;; esac
exec "${program%/*}/python" "$@"
"""


def stand_by(config: Config, node: str) -> int:
    """Run a standby for each of the node's tasks.

    Always return 0, since the scheduler would take any other exit code for the job's failure.
    """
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
        self.config, self.place, self.settings = config.copy(), place, config["standby"]
        # The next attempt says how many `resumeArgs` it has.
        end = len(config["command"]) - config["preload"]["resumeArgs"]
        self.config["command"] = config["command"][:end]
        self.address = f"dunscaith-{os.urandom(16).hex()}-"
        self._process: subprocess.Popen[bytes] | None = None
        self._problem, self._terminated = "", False
        self._container = SharedContainer(config, place.node)

    def run(self) -> None:
        processes.adopt_orphans()
        for number in ENDING_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            with self._listen() as listener:
                shim = self._await_shim(listener)
            if shim:
                self._serve(shim)
        finally:
            processes.kill_all()
            self._container.leave()

    def _on_signal(self, number: int, frame: object) -> None:
        self._terminated = True

    def _listen(self) -> socket.socket:
        """Listen on the task's socket, after dismissing any earlier standby that holds it.

        A standby that no attempt has used, as on a spare node, exits when a connection sends
        nothing.
        """
        address, listener = address_of(self.config, self.place), socket.socket(socket.AF_UNIX)
        with suppress(OSError), connect(address) as earlier:
            earlier.shutdown(socket.SHUT_WR)
            earlier.recv(1)
        listener.bind(address)
        listener.listen()
        return listener

    def _await_shim(self, listener: socket.socket) -> socket.socket | None:
        """Start the waiting process, and return the connection of the next attempt's shim.

        Return None at the end of standard input, which says that no attempt will follow.
        """
        while not self._terminated:
            if not (self._process or self._problem):
                self._start()
            if 0 in (ready := select.select([0, listener.fileno()], [], [], POLL_INTERVAL)[0]):
                break
            if ready and is_same_user(shim := listener.accept()[0]):
                return shim
        return None

    def _serve(self, shim: socket.socket) -> None:
        """Tell the shim where the waiting process listens, and stay until the shim is gone."""
        with suppress(OSError, ValueError), shim.makefile() as requests:
            reason = self._why_cold(json.loads(requests.readline()))
            answer = {"cold": reason} if reason else {"address": self.address, "pid": os.getpid()}
            shim.sendall(json.dumps(answer).encode() + b"\n")
            while (
                self._process and not reason and not select.select([shim], [], [], POLL_INTERVAL)[0]
            ):
                if self._process.poll():  # the start was cold, so the workers wait in vain
                    processes.kill_all()

    def _why_cold(self, revision: str) -> str:
        """Return why the waiting process cannot run this revision of the job, or "" if it can."""
        if revision != self.config["preload"]["revision"]:
            return "the job has been changed since its imports"
        if self._process is None:
            return self._problem or "its imports had not begun"
        if self._process.poll() is None or not self._process.stdout:
            return ""
        os.set_blocking(self._process.stdout.fileno(), False)
        output = (self._process.stdout.read() or b"").decode(errors="replace")
        return f"the waiting process has died{last_line(output)[:300]}"

    def _start(self) -> None:
        """Start runtime/waiting.py as the running attempt's command was started.

        The setup is not run again. The variables and the directory that it left are used instead.
        """
        if (after_setup := self._read_setup()) is None:
            return
        command = Command(self.config | {"setup": []}, self.place)
        try:
            command.read_secrets()
            command.enter_work_dir()
            self._container.join(command.environment())
            argv, environment = command.build(self.settings["masters"], 0, os.devnull)
            changed = environment | after_setup["variables"]
            environment = {name: value for name, value in changed.items() if value is not None}
            inside = len(self.config["entrance"])
            self._process = process = subprocess.Popen(
                argv[:inside] + self._waiting_argv(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=after_setup["cwd"],
                start_new_session=True,
            )
            instructions = self._instructions(argv[inside:]) | {
                "outside": environment if inside else None
            }
            with suppress(BrokenPipeError), process.stdin or open(os.devnull, "wb") as stdin:
                stdin.write(json.dumps(instructions).encode())
        except (NotStartedError, OSError) as error:
            self._problem = f"no process could be started: {error}"

    def _read_setup(self) -> Json | None:
        """Return the variables and directory that the running attempt's setup left.

        Return None until that setup has finished. A spare node uses those of the first node.
        """
        if not self.config["setup"]:
            return {"variables": {}, "cwd": "."}
        try:
            with open(f"{self.config['preload']['setUp']}{self.place.number}.json") as file:
                return dict(json.load(file))
        except (OSError, ValueError):
            return None

    def _waiting_argv(self) -> list[str]:
        own, script = self.settings["command"], self.settings["waiting"]
        if own["program"]:
            return [own["program"], *own["flags"], script]
        return ["/bin/sh", "-c", FIND_PYTHON, "preload", own["script"], script]

    def _instructions(self, argv: list[str]) -> Json:
        """Return what runtime/waiting.py reads on its stdin: the program, and what to import."""
        settings, own = self.settings, self.settings["command"]
        instructions = {"yields": settings["yields"], "workers": [], "isCommand": False}
        # With --no-python, worker.sh is one more argument.
        count = len(own["arguments"]) + len(argv) - len(self.config["command"])
        first = (
            own | instructions | {"address": self.address, "arguments": argv[len(argv) - count :]}
        )
        if not settings["worker"]:
            return dict(first, modules=settings["modules"])
        each = settings["worker"] | instructions | {"modules": settings["modules"]}
        workers = [
            each | self._worker_instructions(local)
            for local in range(self.config["workersPerNode"])
        ]
        launcher = {"modules": ["torch.distributed.run"], "isCommand": not own["program"]}
        return dict(first | launcher, workers=workers)

    def _worker_instructions(self, local: int) -> Json:
        """Return a worker's socket, Python, and the variables that torchrun will give it."""
        count, node = self.config["workersPerNode"], self.place.node_rank
        ranks = {"RANK": node * count + local, "LOCAL_RANK": local, "GROUP_RANK": node}
        ranks |= {"WORLD_SIZE": count * self.config["nodes"], "LOCAL_WORLD_SIZE": count}
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        return {
            "address": f"{self.address}{local}",
            "program": self.settings["worker"]["program"]
            or self.config["given"].get("PYTHON_EXEC"),
            "variables": {name: str(value) for name, value in ranks.items()},
            "defaults": defaults | ({"OMP_NUM_THREADS": "1"} if count > 1 else {}),
        }
