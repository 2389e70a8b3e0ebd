"""Stands for the tasks that a script's steps have on one node, though it has started none of them.

A task is known by two of its variables: CONFIG_VARIABLE, and the job's id, which `steps["job"]`
names. Most tasks also run under a `step_task`, which connects to the monitor's socket.
What the script has started through ssh counts as a task too.
"""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from threading import Event, Thread

from dunscaith.node import processes
from dunscaith.node.batch import ssh
from dunscaith.node.gpus import is_query
from dunscaith.node.program import Program
from dunscaith.node.protocol import (
    CONFIG_VARIABLE,
    HAS_FAILED,
    HAS_PRINTED,
    HAS_READ_GPUS,
    HAS_USED,
    IS_RESCUED,
    MAY_EXIT,
    READ_GPUS,
    SCRIPT_TASK,
    STOP_IS_HANDLED,
    Place,
    report_name,
)
from dunscaith.node.signal_targets import POLL_INTERVAL, SignalTargets
from dunscaith.node.stop_sequence import Kind, StopSequence
from dunscaith.node.warm_start import peer_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dunscaith.node.protocol import Config


class Monitor(Program):
    def __init__(self, config: Config, place: Place) -> None:
        super().__init__(config, place)
        self._steps, self._killed = config["steps"], Event()
        self._listener = socket.socket(socket.AF_UNIX)
        # The connection of each `step_task`, by its process id.
        self._wrappers: dict[int, socket.socket] = {}
        # How often those have said that their task has printed.
        self._prints = 0
        # Those whose task has failed, in order, and how many of them have been let go.
        self.failed: list[socket.socket] = []
        self._released = 0
        # The script's shim has all the GPUs of its own node.
        self._reads_gpus = place.node != config["supervisor"]["node"]
        self.on_failure: Callable[[], None] = lambda: None

    def prepare(self) -> None:
        super().prepare()
        self._listener.bind(f"\0{self._steps['socket']}-{self.place.node}")
        self._listener.listen(socket.SOMAXCONN)
        Thread(target=self._accept, daemon=True).start()

    def start(self, masters: list[tuple[str, int]]) -> None:
        for holder in self._port_holders:
            holder.close()
        if "inPlace" not in self._steps:  # or the script's shim measures the same processes
            self.meter.start(self._reads_gpus)

    def wait(self) -> int:
        """Wait for the order to kill, which also comes when the script has exited."""
        self._killed.wait()
        return 0

    def messages(self) -> Iterator[tuple[str, int, int]]:
        return iter(())

    def has_script_reported(self) -> bool:
        with suppress(OSError):
            return report_name(SCRIPT_TASK) in os.listdir(self.config["ends"])
        return False

    def deliver(self, number: int) -> None:
        """Send a signal to each task, as the scheduler does."""
        tree = processes.process_tree()
        commands = self._commands(tree)
        is_for_all = self._steps["signalsEveryProcess"]
        processes.send(processes.family(commands, tree) if is_for_all else commands, number)

    def forward(self, number: int, workers: list[int], search: bool) -> None:
        """Do nothing, since the scheduler has sent the signal to the script's steps too."""

    def shield(self) -> None:
        """Have each `step_task` keep the scheduler's SIGTERM from its task."""
        self._tell(STOP_IS_HANDLED)

    def stop(self, number: int, workers: list[int], search: bool, sequence: StopSequence) -> None:
        super().stop(number, workers, search, sequence)
        # At one task's failure srun may kill the others, which can be saving on another node.
        while sequence.turn() <= Kind.MAY_SAVE and not self._killed.is_set():
            time.sleep(POLL_INTERVAL)

    def release(self) -> None:
        """Let each `step_task` exit, once the stop is over."""
        self._tell(MAY_EXIT)

    def release_failed(self, count: int) -> None:
        """Let the first `count` of the failed tasks exit."""
        for connection in self.failed[self._released : count]:
            with suppress(OSError):
                connection.send(IS_RESCUED)
        self._released = max(self._released, count)

    def drain(self) -> None:
        return

    def signal_all(self, number: int) -> None:
        pids = self._processes()
        if number == signal.SIGKILL:
            self.meter.sample(pids)
            self._killed.set()
        processes.send(pids, number)

    def end(self) -> None:
        # From now on no `step_task` starts its task, so none can come after the last search.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        processes.kill_all(self._processes)
        self.meter.finish()

    def size(self, logs: Iterable[str]) -> int:
        """Return a number that changes when a task prints.

        The output of a task with no `step_task` cannot be seen, so there any write counts.
        """
        tree = processes.process_tree()
        unwrapped = [pid for pid in self._tasks(tree) if pid not in self._wrappers]
        bare = processes.family([*unwrapped, *self._from_ssh(tree)], tree)
        counts = (re.search(r"wchar: (\d+)", processes.read(pid, "io")) for pid in bare)
        return super().size(logs) + self._prints + sum(int(each[1]) for each in counts if each)

    def _targets(self, number: int, workers: list[int], search: bool) -> SignalTargets:
        return _StepTargets(number, self)

    def _processes(self) -> list[int]:
        tree = processes.process_tree()
        roots = [*self._tasks(tree), *self._from_ssh(tree)]
        return [*processes.descendants(), *processes.family(roots, tree)]

    def _commands(self, tree: processes.Tree) -> list[int]:
        """List the first process of each task, or what that process has left to its wrapper."""
        tasks = self._tasks(tree)
        firsts = (tree.get(task, []) if task in self._wrappers else [task] for task in tasks)
        return [pid for each in firsts for pid in each if not is_query(pid)]

    def _tasks(self, tree: processes.Tree) -> list[int]:
        """List the processes of this attempt's steps whose parent is not this user's."""
        if "job" not in self._steps:
            return []
        if "inPlace" in self._steps:  # the tasks are the script's children, and one may start more
            nested = processes.family(
                [each for pid in [*self._wrappers] for each in tree.get(pid, ())], tree
            )
            return [pid for pid in [*self._wrappers] if pid not in nested]
        return [
            pid
            for parent, children in tree.items()
            if not _is_mine(parent)
            for pid in children
            if _is_mine(pid) and self._is_task(pid, parent)
        ]

    def _from_ssh(self, tree: processes.Tree) -> list[int]:
        """List the topmost processes that this attempt has started through ssh."""
        mine = (pid for children in tree.values() for pid in children if _is_mine(pid))
        marked = {pid for pid in mine if ssh.is_marked(pid, self._steps["socket"])}
        return list(marked.difference(*(tree.get(pid, ()) for pid in marked)))

    def _is_task(self, pid: int, parent: int) -> bool:
        name, job = self._steps["job"]
        if (found := processes.variable(pid, name)) is not None:
            return (found, processes.variable(pid, CONFIG_VARIABLE)) == (job, self._steps["config"])
        # A program that sets its title overwrites its variables.
        return re.match(self._steps["daemon"], processes.read(parent, "cmdline")) is not None

    def _tell(self, message: bytes) -> None:
        for connection in list(self._wrappers.values()):
            with suppress(OSError):
                connection.send(message)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        pid, uid = peer_of(connection)
        with connection, connection.makefile("rb") as lines, suppress(OSError):
            if uid == os.getuid():
                self._wrappers[pid] = connection
                if self._reads_gpus and not self.meter.gpus.sees_all:
                    connection.send(READ_GPUS)
                for line in lines:
                    with suppress(ValueError):  # a line that a kill has cut short
                        self._hear(pid, connection, *json.loads(line))
        self._wrappers.pop(pid, None)
        self.meter.gpus.end_task(pid)

    def _hear(self, pid: int, connection: socket.socket, kind: str, *values: Any) -> None:
        if kind == HAS_PRINTED:
            self._prints += 1
        elif kind == HAS_USED:
            self.meter.add_exited(pid, *values)
        elif kind == HAS_READ_GPUS:
            self.meter.gpus.add_task(pid, *values)
        elif kind == HAS_FAILED:
            self.failed.append(connection)
            self.on_failure()


class _StepTargets(SignalTargets):
    def __init__(self, number: int, monitor: Monitor) -> None:
        self._monitor = monitor
        super().__init__(number, [], os.getpid())

    def find_roots(self, command: int) -> list[int]:
        roots = self._monitor._commands(self._tree)
        self.in_steps = [pid for pid in self._monitor._tasks(self._tree) if pid in roots]
        return [*roots, *self._monitor._from_ssh(self._tree)]


def _is_mine(pid: int) -> bool:
    """Go by the real user, since /proc gives root as the owner of a process that is setuid."""
    return f"\nUid:\t{os.getuid()}\t" in processes.read(pid, "status")
