"""Who gets a signal that is meant for a task.

It goes to the processes that have a handler for it and do the work. What they have started gets
none. What has started them gets it only if it has a handler too, and only when they have left.
"""

import os
import re
import signal
import time
from collections.abc import Iterable

from dunscaith.node import processes
from dunscaith.node.processes import FLAGS, STARTED, THREADS, about, cpu_time, link, stat

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# The thread name of a DataLoader's worker, whose handler is only there to die quietly.
DATA_LOADER = "pt_data_worker"
FORKED_WITHOUT_EXEC = 0x40
# In seconds: for how long a process is watched to see whether it works, and how often.
WATCH, GLANCE = 1.2, 0.05
# A process is idle beside another that uses this many times its processor time.
IDLE_RATIO = 20
# One that has used so many seconds of it, and such a share of its life, has been working.
WORKED_SECONDS, WORKED_SHARE = 30, 0.02


class Route:
    """`workers` are those that are known. Any others are looked for under `command`, if given."""

    def __init__(self, number: int, workers: list[int], command: int) -> None:
        self.number, self._tree = number, processes.children()
        roots = self._roots(command) if command else workers
        ranks = {pid for root in roots if command for pid in processes.ranks(root, self._tree)}
        self._ranks, self._fellows = ranks, set(processes.family(ranks, self._tree))
        # Each wrapper that has a handler, and the children of it that lead to workers.
        self.wrappers: dict[int, list[int]] = {}
        found = [pid for root in roots for pid in self._find(root) or self._programs(root)]
        # The far end of a pipe ends by itself, when it has read all.
        pipes = {name for pid in found for name in processes.pipes(pid)}
        self.workers = [pid for pid in found if link(pid, "fd/0") not in pipes] or found
        # A worker may pass the signal on and leave, so these too can be saving.
        self.handlers = list(filter(self._handles, processes.family(self.workers, self._tree)))

    def forward(self) -> None:
        """For a signal that stops nothing, so that no wrapper could wait for it."""
        below = processes.family(
            (pid for each in self.wrappers.values() for pid in each), self._tree
        )
        processes.send({*self.wrappers, *self.workers}.difference(below), self.number)

    def stop(self) -> None:
        """Returns when all who may be saving have left."""
        # Paused, a wrapper cannot run on between its child's exit and its own signal.
        paused = list(filter(_waits_for_a_child, self.wrappers))
        processes.send(paused, signal.SIGSTOP)
        processes.send(self.workers, self.number)
        waiting, saving = dict(self.wrappers), self.handlers
        while waiting or saving:
            time.sleep(GLANCE)
            saving = list(filter(stat, saving))
            for pid in [pid for pid, leads in waiting.items() if not any(map(stat, leads))]:
                del waiting[pid]
                processes.send([pid], self.number)
                processes.send([pid] * (pid in paused), signal.SIGCONT)

    def _roots(self, command: int) -> list[int]:
        """If the command itself has died, what it left has come to this process."""
        return [command] if stat(command) else processes.offspring(self._tree)

    def _find(self, pid: int) -> list[int]:
        """The workers at or under this process, of those that have a handler or a rank."""
        before = dict(self.wrappers)
        branches = {child: self._find(child) for child in self._tree.get(pid, [])}
        below = [each for found in branches.values() for each in found]
        launches = pid not in self._fellows and not self._fellows.isdisjoint(below)
        if not self._handles(pid) or (launches and not _is_shell(pid)):
            return below or (self._programs(pid) if pid in self._ranks else [])
        if not below or not (_is_shell(pid) or self._only_waits(pid, below)):
            self.wrappers = before
            return [pid]
        # An EXIT trap makes a shell catch every signal that could kill it, and then still die.
        if not (_is_shell(pid) and _catches(pid, signal.SIGSYS)):
            self.wrappers[pid] = [child for child, found in branches.items() if found]
        return below

    def _programs(self, pid: int) -> list[int]:
        """Where nothing has a handler. A shell would die, and leave its program running."""
        inside = self._tree.get(pid, []) if _is_shell(pid) else []
        return [found for child in inside for found in self._programs(child)] or [pid]

    def _handles(self, pid: int) -> bool:
        return _catches(pid, self.number) and about(pid, "comm").strip() != DATA_LOADER

    def _only_waits(self, pid: int, below: list[int]) -> bool:
        """A launcher does. A trainer may have children with handlers too, which are its own."""
        started = [each for each in below if not _is_fork(each)]
        if not started or _has_worked(pid):
            return False
        return _waits_for_a_child(pid) or _is_idle_beside(pid, started)


def _catches(pid: int, number: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", about(pid, "status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _is_shell(pid: int) -> bool:
    return os.path.basename(link(pid, "exe")) in SHELLS


def _is_fork(pid: int) -> bool:
    return any(int(flags) & FORKED_WITHOUT_EXEC for flags in stat(pid)[FLAGS : FLAGS + 1])


def _waits_for_a_child(pid: int) -> bool:
    """And for nothing else, so that nobody can be waiting for it."""
    alone = stat(pid)[THREADS : THREADS + 1] == ["1"]
    return alone and re.search("do_wait|sigsuspend", about(pid, "wchan")) is not None


def _has_worked(pid: int) -> bool:
    started = sum(map(int, stat(pid)[STARTED : STARTED + 1])) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return cpu_time(pid) > max(WORKED_SECONDS, WORKED_SHARE * age)


def _is_idle_beside(pid: int, others: Iterable[int]) -> bool:
    before = {each: cpu_time(each) for each in (pid, *others)}
    for _ in range(round(WATCH / GLANCE)):
        time.sleep(GLANCE)
        own, *theirs = (cpu_time(each) - then for each, then in before.items())
        if own > 0 and 0 < max(theirs) <= own * IDLE_RATIO:
            return False
        if max(theirs) > WATCH / 4:
            break
    return max(theirs) > own * IDLE_RATIO
