"""Finds a task's processes in /proc, and signals them."""

import ctypes
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

Tree = dict[int, list[int]]

# Positions in /proc/PID/stat, counted from after the name.
STATE, PARENT, FLAGS, THREADS, STARTED = 0, 1, 6, 17, 19

PR_SET_CHILD_SUBREAPER = 36

# The first process of an image or of a warm start, which need not be this process's descendant.
adopted: set[int] = set()
# The standby of a warm start. Its descendants are the task's, and it is not.
fosters: set[int] = set()
# What waits to run the setup's EXIT trap. It outlives the command, and is no part of it.
spared: set[int] = set()


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[int]:
    tree = children()
    for known in (adopted, fosters):
        known.intersection_update({pid for each in tree.values() for pid in each})
    return list(dict.fromkeys(family([*offspring(tree), *adopted], tree)))


def offspring(tree: Tree) -> list[int]:
    """The children of this process, and of those that keep some for it."""
    return [pid for parent in (os.getpid(), *fosters) for pid in tree.get(parent, [])]


def family(roots: Iterable[int], tree: Tree) -> list[int]:
    found = list(roots)
    for pid in found:
        found += tree.get(pid, [])
    return found


def children() -> Tree:
    """The living children of every process."""
    tree: Tree = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if (fields := stat(pid)) and pid not in spared:
            tree.setdefault(int(fields[PARENT]), []).append(pid)
    return tree


def graft_steps(tree: Tree, command: int) -> list[int]:
    """Put the programs that the command has had the scheduler start under what waits for them.

    They are children of the scheduler's daemon, and have inherited the task's variables.
    Returns them and their descendants.
    """
    marks, daemon = _task_marks(command), about(os.getppid(), "comm")
    daemons = [pid for pid in tree if about(pid, "comm") == daemon and _owner(pid) != os.getuid()]
    own = family([command], tree)
    for pid in [pid for each in daemons for pid in tree[each] if None not in marks]:
        if _task_marks(pid) == marks and pid not in own and command not in family([pid], tree):
            last = _last_argument(pid)
            waiting = (each for each in own if _last_argument(each) == last)
            tree.setdefault(next(waiting, command), []).append(pid)
    return [pid for pid in family([command], tree) if pid not in own]


def _last_argument(pid: int) -> str:
    return about(pid, "cmdline").removesuffix("\0").rpartition("\0")[2]


def _task_marks(pid: int) -> list[str | None]:
    return [variable(pid, name) for name in ("DISPATCH_STOP_FILE", "RANK")]


def _owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def stat(pid: int) -> list[str]:
    """Nothing for one that has ended. A zombie that still has threads has only lost its first."""
    fields = about(pid, "stat").rpartition(")")[2].split()
    return fields if fields and (fields[STATE] != "Z" or fields[THREADS] != "1") else []


def about(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def pipes(pid: int) -> set[str]:
    """Those that take its output, by the name that their readers' `fd/0` has too."""
    return {name for name in (link(pid, "fd/1"), link(pid, "fd/2")) if name.startswith("pipe:")}


def variable(pid: int, name: str) -> str | None:
    """As it was when the program started."""
    _, found, rest = f"\0{about(pid, 'environ')}".partition(f"\0{name}=")
    return rest.partition("\0")[0] if found else None


def cpu_time(pid: int) -> float:
    """In seconds, of all its threads. The clock's number is made as clock_getcpuclockid does."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        return 0


def ranks(command: int, tree: Tree) -> list[int]:
    """The processes that a launcher under this command has given a rank each."""
    marks = ["TORCHELASTIC_RUN_ID"] + ["LOCAL_RANK"] * (variable(command, "RANK") is None)
    found, waiting = [], list(tree.get(command, []))
    for pid in waiting:
        if any(variable(pid, name) is not None for name in marks):
            found.append(pid)
        else:
            waiting += tree.get(pid, [])
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all() -> None:
    pause = 0.005
    while pids := descendants():
        send(pids, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 1)
