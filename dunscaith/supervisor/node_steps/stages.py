"""One step that runs `node.preparation` on some nodes, and what they have answered."""

import json
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dunscaith.engine.observing.evidence import LOG_TAIL
from dunscaith.node.protocol import ANSWER
from dunscaith.records.disk import Disk
from dunscaith.supervisor.machine import BatchMachine, kill_launcher


class StageStep:
    """`terms` are its launcher's argv and environment."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[str],
        terms: tuple[list[str], dict[str, str]],
        machine: BatchMachine,
        disk: Disk,
        log: Path,
    ) -> None:
        self.name, self.nodes, self._disk, self._log = name, nodes, disk, log
        # By node, its latest word, and what went wrong there.
        self.words: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        # The end of what the launcher itself has printed.
        self.output = self._unfinished_line = ""
        self._process, self._relay = machine.spawn(*terms, self._heard, subprocess.PIPE)

    @property
    def is_over(self) -> bool:
        return not self._relay.is_alive()

    def that_said(self, *words: str) -> set[str]:
        return {node for node in self.nodes if self.words.get(node) in words}

    def release(self) -> None:
        """Tell its processes that the allocation has no more use for them."""
        if self._process.stdin:
            self._process.stdin.close()

    def kill(self, has_roles: bool) -> None:
        kill_launcher(self._process, has_roles)

    def _heard(self, block: bytes) -> None:
        text = self._unfinished_line + block.decode(errors="replace")
        *lines, self._unfinished_line = text[-16 * LOG_TAIL :].split("\n")
        for line in lines:
            try:
                node, word, problem = map(str, json.loads(line.partition(ANSWER)[2]))
            except (ValueError, TypeError):
                self.output = f"{self.output}{line}\n"[-LOG_TAIL:]
            else:
                self.problems |= {node: problem} if problem else {}
                self.words[node] = word
        with suppress(OSError):
            self._disk.append(self._log, block)
