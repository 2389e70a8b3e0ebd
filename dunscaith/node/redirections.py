"""Follows output that a command has redirected to files of its own, in place of its log.

Their size shows that the task has not stalled, and their end shows why it failed.
"""

import os
import time
from collections.abc import Callable
from stat import S_ISREG

from dunscaith.node import processes
from dunscaith.node.errors import LONG_TAIL
from dunscaith.node.failure import root_cause, tail
from dunscaith.node.signal_handlers import is_shell

# Seconds between polls of the processes. The interval grows as the command settles.
FIRST_INTERVAL, LONGEST_INTERVAL = 0.2, 30
# Seconds of processor time. An interpreter needs more than this just to start.
BRIEF_CPU_TIME = 0.006


class Redirections:
    """The files that a task's workers write their output to.

    Other processes do not count, since a monitor goes on writing when the workers hang.
    """

    def __init__(self, log: os.stat_result) -> None:
        self._log = (log.st_dev, log.st_ino)
        # Each file's path under /proc, by device and inode. That path works across images, for as
        # long as the writer lives.
        self._streams: dict[tuple[int, int], str] = {}
        # The files' real paths, by rank. The only worker of a plain command has the rank None.
        self._names: dict[str | None, list[str]] = {}
        # The same, as the last poll found them.
        self._last_seen: dict[str | None, list[str]] = {}

    def follow(self, command: int, first: Callable[[], int], stall_after: float | None) -> None:
        """Poll until the command has exited. `first` returns the process above the workers."""
        interval = FIRST_INTERVAL
        longest = min(stall_after / 4, LONGEST_INTERVAL) if stall_after else LONGEST_INTERVAL
        while processes.stat(command):
            time.sleep(interval)
            self.poll(first())
            if any(names != self._names.get(rank) for rank, names in self._last_seen.items()):
                time.sleep(FIRST_INTERVAL)
                self.poll(first())
            interval = min(interval * 1.25, longest)

    def size(self) -> int:
        return sum(stat.st_size for stat in map(_stat, self._streams.values()) if stat)

    def names(self, rank: int | None) -> list[str]:
        """Return the files that a worker last wrote to, with its standard error last."""
        return self._names.get(None if rank is None else str(rank), [])

    def ends(self, code: int, log: str) -> str:
        """Return the end of each file of the worker that has failed. `log` is the log's own end."""
        blamed = root_cause(code, log)
        ends = ((name, tail(name, LONG_TAIL // 4)) for name in self.names(blamed and blamed[0]))
        return "".join(f"dunscaith: the end of {name}:\n{end}" for name, end in ends if end)

    def poll(self, command: int) -> None:
        """Find the workers' files. Known files are replaced only when two polls agree.

        A single poll can come just as a worker fails, and find it without files, or only its shell.
        """
        tree = processes.process_tree()
        everyone, ranks = processes.family([command], tree), processes.ranks(command, tree)
        streams: dict[tuple[int, int], str] = {}
        seen: dict[str | None, list[str]] = {}
        for pid in ranks or [_busiest(everyone)]:
            streams |= (files := self._files(_outputs(pid, everyone)))
            names = [os.path.realpath(stream) for stream in files.values()]
            rank = processes.variable(pid, "RANK") if ranks else None
            # A process that is exiting has closed its files, and may take long to be gone.
            if processes.readlink(pid, "fd/1") or processes.readlink(pid, "fd/2"):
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
    """Guess the worker of a command without ranks, as the process with the most CPU time.

    A shell loop that monitors can use more than a worker that mostly waits. So a shell counts only
    if no other program has used more than BRIEF_CPU_TIME.
    """
    times = {pid: processes.cpu_time(pid) for pid in everyone}
    return max(
        everyone, key=lambda pid: (times[pid] > BRIEF_CPU_TIME and not is_shell(pid), times[pid])
    )


def _outputs(worker: int, everyone: list[int]) -> list[str]:
    """List a worker's stdout and stderr, and the files of their pipes' readers, such as tee."""
    streams, writers = [f"/proc/{worker}/fd/1", f"/proc/{worker}/fd/2"], [worker]
    for writer in writers:
        pipes = processes.pipes(writer)
        for pid in (each for each in everyone if pipes and each not in writers):
            if processes.readlink(pid, "fd/0") in pipes:
                writers.append(pid)
                streams += [f"/proc/{pid}/fd/{number}" for number in (1, 3)]
    return streams


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
