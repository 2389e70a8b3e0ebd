"""Follows output that a command has sent to files of its own, in place of its log."""

import os
import time
from collections.abc import Callable
from stat import S_ISREG

from dunscaith.node import processes
from dunscaith.node.signal_handlers import is_shell

# Seconds between looks at the processes, which grow fewer as the command settles.
FIRST_PAUSE, LONGEST_PAUSE = 0.2, 30
# Seconds of processor time. An interpreter needs more than this just to start.
BRIEF = 0.006


class Redirections:
    """Only the workers' count, since a monitor beside them goes on writing when they hang."""

    def __init__(self, log: os.stat_result) -> None:
        self._log = (log.st_dev, log.st_ino)
        # By file, its name under /proc, which holds in any image for as long as its writer lives.
        self._streams: dict[tuple[int, int], str] = {}
        # By rank, the files' own names. The only worker of a plain command has no rank here.
        self._names: dict[str | None, list[str]] = {}
        # The same, as the last look found them.
        self._last_seen: dict[str | None, list[str]] = {}

    def follow(self, command: int, first: Callable[[], int], stall_after: float | None) -> None:
        """Until the command has exited. `first` gives the process under which its workers are."""
        pause = FIRST_PAUSE
        longest = min(stall_after / 4, LONGEST_PAUSE) if stall_after else LONGEST_PAUSE
        while processes.stat(command):
            time.sleep(pause)
            self.look(first())
            if any(names != self._names.get(rank) for rank, names in self._last_seen.items()):
                time.sleep(FIRST_PAUSE)
                self.look(first())
            pause = min(pause * 1.25, longest)

    def size(self) -> int:
        return sum(stat.st_size for stat in map(_stat, self._streams.values()) if stat)

    def names(self, rank: int | None) -> list[str]:
        """Where this worker last wrote, with its errors last."""
        return self._names.get(None if rank is None else str(rank), [])

    def look(self, command: int) -> None:
        """Note the workers' files. Those that are known give way only when two looks agree.

        One look can come just as a worker fails, and find it without files, or only its shell.
        """
        tree = processes.children()
        everyone, ranks = processes.family([command], tree), processes.ranks(command, tree)
        streams: dict[tuple[int, int], str] = {}
        seen: dict[str | None, list[str]] = {}
        for pid in ranks or [_busiest(everyone)]:
            streams |= (files := self._files(_outputs(pid, everyone)))
            names = [os.path.realpath(stream) for stream in files.values()]
            rank = processes.variable(pid, "RANK") if ranks else None
            # A process that is leaving has closed its files, and may take long to be gone.
            if processes.link(pid, "fd/1") or processes.link(pid, "fd/2"):
                seen[rank] = names
        for rank, names in seen.items():
            if not self._names.get(rank) or names == self._last_seen.get(rank):
                self._names[rank] = names
        self._streams, self._last_seen = streams, seen

    def _files(self, streams: list[str]) -> dict[tuple[int, int], str]:
        stats = {stream: _stat(stream) for stream in streams}
        files = {(s.st_dev, s.st_ino): n for n, s in stats.items() if s and S_ISREG(s.st_mode)}
        return {key: name for key, name in files.items() if key != self._log}


def _busiest(everyone: list[int]) -> int:
    """Return the worker of a plain command.

    A monitor's loop can outrun a worker that mostly waits. So a shell counts only if no program
    has worked for longer than `sleep` and its like do.
    """
    times = {pid: processes.cpu_time(pid) for pid in everyone}
    return max(everyone, key=lambda pid: (times[pid] > BRIEF and not is_shell(pid), times[pid]))


def _outputs(worker: int, everyone: list[int]) -> list[str]:
    """Its standard streams, and the files of those that read them through pipes, such as tee."""
    streams, writers = [f"/proc/{worker}/fd/1", f"/proc/{worker}/fd/2"], [worker]
    for writer in writers:
        pipes = processes.pipes(writer)
        for pid in (each for each in everyone if pipes and each not in writers):
            if processes.link(pid, "fd/0") in pipes:
                writers.append(pid)
                streams += [f"/proc/{pid}/fd/{number}" for number in (1, 3)]
    return streams


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
