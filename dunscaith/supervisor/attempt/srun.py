"""The scheduler's commands that start an attempt's tasks, one for each part of the job."""

import subprocess
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from dunscaith.engine.observing.evidence import LOG_TAIL
from dunscaith.records.disk import Disk
from dunscaith.supervisor.machine import BatchMachine, kill_launcher

# Seconds for the last words of a launcher that has exited.
LAST_OUTPUT = 0.2


class PartCommand(NamedTuple):
    """What the batch script says of one part."""

    launcher: list[str]
    command: list[str]


def read_commands(words: list[str]) -> list[PartCommand]:
    commands = []
    while words:
        end = int(words[0]) + 1
        split = words.index("--")
        commands.append(PartCommand(words[1:split], words[split + 1 : end]))
        words = words[end:]
    return commands


class Launchers:
    """What they print is kept in memory too, since a full disk must not hide a kill for memory."""

    def __init__(self, machine: BatchMachine, disk: Disk, log: Path) -> None:
        self._machine, self._disk, self._log = machine, disk, log
        self._terms: list[tuple[list[str], dict[str, str]]] = []
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: dict[int, Thread] = {}
        self._tail = b""
        self.started_at = 0.0

    @property
    def age(self) -> float:
        return self._machine.monotonic() - self.started_at

    def start(self, terms: list[tuple[list[str], dict[str, str]]]) -> None:
        """Each part's argv and environment."""
        self._terms = terms
        self.restart(set(range(len(terms))))

    def restart(self, parts: set[int]) -> None:
        self._tail, self.started_at = b"", self._machine.monotonic()
        with suppress(OSError):
            self._disk.jot(self._log, b"")
        for part in sorted(parts):
            started = self._machine.spawn(*self._terms[part], self._heard)
            self._processes[part], self._relays[part] = started

    def exited(self) -> set[int]:
        return {part for part, process in self._processes.items() if process.poll() is not None}

    @property
    def alive(self) -> bool:
        return any(process.poll() is None for process in self._processes.values())

    def output(self) -> str:
        """The end of what they have printed."""
        for part in self.exited():
            self._relays[part].join(LAST_OUTPUT)
        return self._tail.decode(errors="replace")

    def terminate(self) -> None:
        for process in self._processes.values():
            process.terminate()

    def kill(self, has_roles: bool) -> None:
        for process in self._processes.values():
            kill_launcher(process, has_roles)

    def _heard(self, block: bytes) -> None:
        self._tail = (self._tail + block)[-LOG_TAIL:]
        with suppress(OSError):
            self._disk.append(self._log, block)
