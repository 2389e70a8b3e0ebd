"""Starts a job step with one process on each of some nodes, and collects what the shims answer."""

import json
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dunscaith.adapter import Adapter
from dunscaith.engine.observing.evidence import LOG_TAIL
from dunscaith.frozen import frozen
from dunscaith.node.protocol import ANSWER
from dunscaith.records.record import Record
from dunscaith.supervisor.machine import BatchMachine, Child, Spawn, kill_srun
from dunscaith.supervisor.task_config import ConfiguredPart, srun_environment, write_config


@frozen
class NodeStep:
    """A request to run a command once on each node. `srun` is the batch script's argv of srun."""

    name: str
    nodes: Sequence[str]
    srun: Sequence[str]
    environ: Mapping[str, str]
    command: Sequence[str]

    def start(
        self,
        adapter: Adapter,
        spawn: Spawn,
        on_output: Callable[[bytes], None] = lambda block: None,
        stdin: int = subprocess.DEVNULL,
    ) -> Child:
        argv, environment = adapter.node_step(self.srun, self.name, self.nodes, self.environ)
        return spawn([*argv, *self.command], environment, on_output, stdin)


def shim_step(
    record: Record, name: str, nodes: Sequence[str], part: ConfiguredPart, path: Path
) -> NodeStep:
    """Write a part's config to `path`, and return the step whose shims read that file."""
    command = write_config(record, path, part.config)
    return NodeStep(name, nodes, part.srun, srun_environment(part.config), command)


class RunningShims:
    """Starts a step from `shim_step`, logs its output, and keeps each node's latest answer."""

    def __init__(
        self, step: NodeStep, adapter: Adapter, machine: BatchMachine, record: Record, attempt: int
    ) -> None:
        self.name, self.nodes = step.name, step.nodes
        self._disk, self._log = record.disk, record.paths.attempt(attempt).stage_log(step.name)
        # By node: "waiting", "done" or "failed", and the message of a failure.
        self.statuses: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        # The tail of what srun itself has printed.
        self.output = ""
        self._partial_line = ""
        self._process, self._reader = step.start(
            adapter, machine.spawn, self._on_output, subprocess.PIPE
        )

    @property
    def is_over(self) -> bool:
        return not self._reader.is_alive()

    def nodes_with(self, *statuses: str) -> set[str]:
        return {node for node in self.nodes if self.statuses.get(node) in statuses}

    def release(self) -> None:
        """Close the shims' standard input, which tells them that no attempt will follow."""
        if self._process.stdin:
            self._process.stdin.close()

    def kill(self, keep_step: bool) -> None:
        kill_srun(self._process, keep_step)

    def _on_output(self, block: bytes) -> None:
        text = self._partial_line + block.decode(errors="replace")
        *lines, self._partial_line = text[-16 * LOG_TAIL :].split("\n")
        for line in lines:
            try:
                node, status, problem = map(str, json.loads(line.partition(ANSWER)[2]))
            except (ValueError, TypeError):
                self.output = f"{self.output}{line}\n"[-LOG_TAIL:]
            else:
                if problem:
                    self.problems[node] = problem
                self.statuses[node] = status
        with suppress(OSError):
            self._disk.append(self._log, block)
