"""Who gets a signal that is meant for a task.

It goes to the processes that have a handler for it and do the work. What they have started gets
none. What has started them gets it only if it has a handler too, and only when they have left.
"""

import os
import re
import time
from collections.abc import Iterable

from dunscaith.node import processes
from dunscaith.node.processes import FLAGS, STARTED, THREADS, about, cpu_time, link, stat
from dunscaith.node.signal_handlers import handles, has_exit_trap, is_shell, kind_of
from dunscaith.node.stop_sequence import Kind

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
        # The processes in steps of the command's own, which the scheduler signals by itself.
        self.in_steps = processes.graft_steps(self._tree, command) if command else []
        self._roots = roots = self._find_roots(command) if command else workers
        self._given = workers
        ranks = {pid for root in roots if command for pid in processes.ranks(root, self._tree)}
        self._ranks, self._fellows = ranks, set(processes.family(ranks, self._tree))
        # Each wrapper that has a handler, and the children of it that lead to workers.
        self.wrappers: dict[int, list[int]] = {}
        found = [pid for root in roots for pid in self._find(root) or self._programs(root)]
        # The far end of a pipe ends by itself, when it has read all.
        pipes = {name for pid in found for name in processes.pipes(pid)}
        self.workers = [pid for pid in found if link(pid, "fd/0") not in pipes] or found
        # The shells above the workers, and the programs with no handler that they run beside them.
        self._scripts: list[int] = []
        self.bystanders = [pid for root in roots for pid in self._find_beside(root, set(found))]

    @property
    def is_running(self) -> bool:
        return any(map(stat, self._roots))

    @property
    def has_script(self) -> bool:
        return any(map(stat, self._scripts))

    def runs_later_line(self) -> bool:
        """Say whether a shell above the workers has started something since they were found."""
        tree = processes.children()
        return any(set(tree.get(pid, ())) - set(self._tree[pid]) for pid in self._scripts)

    def kind(self, pid: int) -> Kind:
        return kind_of(pid, self.number, is_rank=pid in self._fellows or pid in self._given)

    def servers_under(self, pid: int) -> list[int]:
        """List the topmost servers that a process has started. A fork only shares its sockets."""
        found = []
        for child in self._tree.get(pid, []):
            serves = not _is_fork(child) and kind_of(child, self.number) is Kind.SERVES
            found += [child] if serves else self.servers_under(child)
        return found

    def handlers_under(self, pid: int, left_out: list[int]) -> list[int]:
        """List a process's family members that have a handler, but for these and their own."""
        others = set(processes.family(left_out, self._tree))
        family = processes.family([pid], self._tree)
        return [each for each in family if each not in others and handles(each, self.number)]

    def forward(self) -> None:
        """For a signal that stops nothing, so that no wrapper could wait for it."""
        below = processes.family(
            (pid for each in self.wrappers.values() for pid in each), self._tree
        )
        processes.send({*self.wrappers, *self.workers}.difference(below), self.number)

    def _find_roots(self, command: int) -> list[int]:
        """If the command itself has died, what it left has come to this process."""
        return [command] if stat(command) else processes.offspring(self._tree)

    def _find(self, pid: int) -> list[int]:
        """The workers at or under this process, of those that have a handler or a rank."""
        before = dict(self.wrappers)
        branches = {child: self._find(child) for child in self._tree.get(pid, [])}
        below = [each for found in branches.values() for each in found]
        launches = pid not in self._fellows and not self._fellows.isdisjoint(below)
        if not handles(pid, self.number) or (launches and not is_shell(pid)):
            return below or (self._programs(pid) if pid in self._ranks else [])
        if not below or not (is_shell(pid) or self._only_waits(pid, below)):
            self.wrappers = before
            return [pid]
        if not has_exit_trap(pid):
            self.wrappers[pid] = [child for child, found in branches.items() if found]
        return below

    def _programs(self, pid: int) -> list[int]:
        """Where nothing has a handler. A shell would die, and leave its program running."""
        inside = self._tree.get(pid, []) if is_shell(pid) else []
        return [found for child in inside for found in self._programs(child)] or [pid]

    def _find_beside(self, pid: int, workers: set[int]) -> list[int]:
        """List the bystanders under a process. What reads a pipe ends with its input instead."""
        if pid in workers:
            return []
        children, found = self._tree.get(pid, []), []
        if children and is_shell(pid):
            self._scripts.append(pid)
        for child in children:
            if not workers.isdisjoint(processes.family([child], self._tree)):
                found += self._find_beside(child, workers)
            elif is_shell(pid):
                programs = self._programs(child)
                found += [each for each in programs if not link(each, "fd/0").startswith("pipe:")]
        return found

    def _only_waits(self, pid: int, below: list[int]) -> bool:
        """A launcher does. A trainer may have children with handlers too, which are its own."""
        started = [each for each in below if not _is_fork(each)]
        if not started or _has_worked(pid):
            return False
        return waits_for_a_child(pid) or _is_idle_beside(pid, started)


def _is_fork(pid: int) -> bool:
    return any(int(flags) & FORKED_WITHOUT_EXEC for flags in stat(pid)[FLAGS : FLAGS + 1])


def waits_for_a_child(pid: int) -> bool:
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
