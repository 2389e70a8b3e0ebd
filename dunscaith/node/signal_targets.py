"""Chooses the processes that get a signal which is meant for a task.

The signal goes to the trainer, and not to the shells and launchers around it.

- A *worker* has a handler and does the work. It gets the signal, and its children do not.
- A *wrapper* has a handler too, but only waits for a worker. It gets the signal when its workers
  have exited. A parent with no handler gets none.
- A *bystander* has no handler, and runs beside a worker in the same shell script. It gets the
  signal last.
"""

import os
import re
import time
from collections.abc import Iterable

from dunscaith.node import processes
from dunscaith.node.processes import STARTED, THREADS, cpu_time, is_fork, read, readlink, stat
from dunscaith.node.signal_handlers import handles, has_exit_trap, is_shell, kind_of
from dunscaith.node.stop_sequence import Kind

# For how many seconds a process's CPU time is sampled to see whether it works, and how often.
SAMPLE_SECONDS, POLL_INTERVAL = 1.2, 0.05
# A process is idle beside another that uses this many times its processor time.
IDLE_RATIO = 20
# A process has been working if its CPU time exceeds both these seconds and this share of its age.
WORKED_SECONDS, WORKED_SHARE = 30, 0.02


class SignalTargets:
    """A snapshot of a task's workers, wrappers and bystanders, for the signal `number`.

    The workers are searched for under the process `command`. If that is 0, the search starts from
    `workers`, which worker.sh has reported.
    """

    def __init__(self, number: int, workers: list[int], command: int) -> None:
        self.number, self._tree = number, self.read_tree()
        # The processes in steps of the command's own, which the scheduler signals by itself.
        self.in_steps: list[int] = []
        self._roots = roots = self.find_roots(command) if command else workers
        self._known_workers = workers
        ranks = {pid for root in roots if command for pid in processes.ranks(root, self._tree)}
        self._ranks, self._rank_families = ranks, set(processes.family(ranks, self._tree))
        # Each wrapper that has a handler, and the children of it that lead to workers.
        self.wrappers: dict[int, list[int]] = {}
        found = [pid for root in roots for pid in self._find_workers(root) or self._programs(root)]
        # A pipe's reader, such as tee, needs no signal, since it exits at the end of its input.
        pipes = {name for pid in found for name in processes.pipes(pid)}
        self.workers = [pid for pid in found if readlink(pid, "fd/0") not in pipes] or found
        # The shells above the workers, and the programs with no handler that they run beside them.
        self._scripts: list[int] = []
        self.bystanders = [pid for root in roots for pid in self._find_bystanders(root, set(found))]

    @property
    def is_running(self) -> bool:
        return any(map(stat, self._roots))

    @property
    def has_script(self) -> bool:
        return any(map(stat, self._scripts))

    def runs_later_line(self) -> bool:
        """Return whether a shell above the workers has started a process since the snapshot."""
        tree = self.read_tree()
        return any(set(tree.get(pid, ())) - set(self._tree[pid]) for pid in self._scripts)

    def kind(self, pid: int) -> Kind:
        return kind_of(
            pid, self.number, is_rank=pid in self._rank_families or pid in self._known_workers
        )

    def servers_under(self, pid: int) -> list[int]:
        """List the topmost servers that a process has started. A fork only shares its sockets."""
        found = []
        for child in self._tree.get(pid, []):
            serves = not is_fork(child) and kind_of(child, self.number) is Kind.SERVES
            found += [child] if serves else self.servers_under(child)
        return found

    def handlers_under(self, pid: int, left_out: list[int]) -> list[int]:
        """List a process and its descendants that have a handler, less the trees of `left_out`."""
        others = set(processes.family(left_out, self._tree))
        family = processes.family([pid], self._tree)
        return [each for each in family if each not in others and handles(each, self.number)]

    def forward(self) -> None:
        """Send the signal at once to the topmost wrappers and workers.

        This is for a signal other than the stop signal. The workers do not exit on such a signal,
        so a wrapper's cannot be held back until they have.
        """
        below = processes.family(
            (pid for each in self.wrappers.values() for pid in each), self._tree
        )
        processes.send({*self.wrappers, *self.workers}.difference(below), self.number)

    def read_tree(self) -> processes.Tree:
        return processes.process_tree()

    def find_roots(self, command: int) -> list[int]:
        """Return the processes under which to search for workers, and set `in_steps`."""
        self.in_steps = processes.graft_steps(self._tree, command)
        return self._command_or_orphans(command)

    def _command_or_orphans(self, command: int) -> list[int]:
        """Return the command, or if it has exited, the orphans that it left to the shim."""
        return [command] if stat(command) else processes.offspring(self._tree)

    def _find_workers(self, pid: int) -> list[int]:
        """List the workers at or under a process, and add the wrappers above them to `wrappers`.

        A rank under which nothing has a handler counts as a worker too.
        """
        before = dict(self.wrappers)
        branches = {child: self._find_workers(child) for child in self._tree.get(pid, [])}
        below = [each for found in branches.values() for each in found]
        launches = pid not in self._rank_families and not self._rank_families.isdisjoint(below)
        if not handles(pid, self.number) or (launches and not is_shell(pid)):
            return below or (self._programs(pid) if pid in self._ranks else [])
        if not below or not (is_shell(pid) or self._only_waits(pid, below)):
            self.wrappers = before
            return [pid]
        if not has_exit_trap(pid):
            self.wrappers[pid] = [child for child, found in branches.items() if found]
        return below

    def _programs(self, pid: int) -> list[int]:
        """List the programs that a shell is running, or the process itself if it is no shell.

        Where nothing has a handler these get the signal, since a shell would die and leave its
        program running.
        """
        inside = self._tree.get(pid, []) if is_shell(pid) else []
        return [found for child in inside for found in self._programs(child)] or [pid]

    def _find_bystanders(self, pid: int, workers: set[int]) -> list[int]:
        """List the bystanders under a process, and add the shells above workers to `_scripts`.

        A program that reads a pipe is left out, since it exits at the end of its input.
        """
        if pid in workers:
            return []
        children, found = self._tree.get(pid, []), []
        if children and is_shell(pid):
            self._scripts.append(pid)
        for child in children:
            if not workers.isdisjoint(processes.family([child], self._tree)):
                found += self._find_bystanders(child, workers)
            elif is_shell(pid):
                programs = self._programs(child)
                found += [
                    each for each in programs if not readlink(each, "fd/0").startswith("pipe:")
                ]
        return found

    def _only_waits(self, pid: int, below: list[int]) -> bool:
        """Return whether a process only waits for the workers `below` it, as a launcher does.

        A trainer may have children with handlers too, and it is left to stop them itself.
        """
        started = [each for each in below if not is_fork(each)]
        if not started or _has_worked(pid):
            return False
        return waits_for_a_child(pid) or _is_idle_beside(pid, started)


def waits_for_a_child(pid: int) -> bool:
    """Return whether a process has one thread, which is blocked waiting for a child.

    Such a process is safe to pause, since no other can be waiting for it.
    """
    alone = stat(pid)[THREADS : THREADS + 1] == ["1"]
    return alone and re.search("do_wait|sigsuspend", read(pid, "wchan")) is not None


def _has_worked(pid: int) -> bool:
    started = sum(map(int, stat(pid)[STARTED : STARTED + 1])) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return cpu_time(pid) > max(WORKED_SECONDS, WORKED_SHARE * age)


def _is_idle_beside(pid: int, others: Iterable[int]) -> bool:
    """Sample CPU times, and return whether a process is idle while one of `others` works."""
    before = {each: cpu_time(each) for each in (pid, *others)}
    for _ in range(round(SAMPLE_SECONDS / POLL_INTERVAL)):
        time.sleep(POLL_INTERVAL)
        own, *theirs = (cpu_time(each) - then for each, then in before.items())
        if own > 0 and 0 < max(theirs) <= own * IDLE_RATIO:
            return False
        if max(theirs) > SAMPLE_SECONDS / 4:
            break
    return max(theirs) > own * IDLE_RATIO
