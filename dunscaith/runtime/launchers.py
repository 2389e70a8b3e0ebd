"""The scheduler's commands that start an attempt's tasks, one for each part of the job."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    """What the batch script says of one part."""

    launcher: list[str]
    command: list[str]


def read_launches(words: list[str]) -> list[Launch]:
    launches = []
    while words:
        end = int(words[0]) + 1
        split = words.index("--")
        launches.append(Launch(words[1:split], words[split + 1 : end]))
        words = words[end:]
    return launches


class Launchers:
    def __init__(self, log: Path) -> None:
        self.log = log
        self._terms: list[tuple[list[str], dict[str, str]]] = []
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, terms: list[tuple[list[str], dict[str, str]]]) -> None:
        """Each part's argv and environment."""
        self._terms = terms
        self.restart(set(range(len(terms))))

    def restart(self, parts: set[int]) -> None:
        self.log.write_bytes(b"")
        with self.log.open("ab") as log:
            for part in sorted(parts):
                argv, environment = self._terms[part]
                self._processes[part] = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
                )

    def exited(self) -> set[int]:
        return {part for part, process in self._processes.items() if process.poll() is not None}

    @property
    def alive(self) -> bool:
        return len(self.exited()) < len(self._processes)

    def terminate(self) -> None:
        for process in self._processes.values():
            process.terminate()

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()
