"""Finds a task's processes in /proc, and signals them."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

# The children of each process, by process id.
Tree = dict[int, list[int]]

# Positions in /proc/PID/stat, counted from after the name.
STATE, PARENT, FLAGS, THREADS, STARTED = 0, 1, 6, 17, 19

PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
OWN_NAME = "dunscaith"
FORKED_WITHOUT_EXEC = 0x40

# The first process in an image or of a warm start. It is the task's, though not our descendant.
adopted: set[int] = set()
# The standby of a warm start. Its descendants belong to the task, but it does not itself.
standbys: set[int] = set()
# Processes that outlive the command and are no part of it, as for the setup's EXIT trap.
spared: set[int] = set()
# Processes that the shim runs for itself.
foreign: set[int] = set()


def adopt_orphans() -> None:
    """Make this process the parent of every descendant whose own parent exits."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def rename(name: str = OWN_NAME) -> None:
    """Take a name that a script's `pkill python` does not match."""
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def descendants() -> list[int]:
    """List every living process of the task."""
    known = {*adopted, *standbys}  # first, since another thread may add one during the search
    tree = process_tree()
    for pid in known.difference(*tree.values()):
        adopted.discard(pid)
        standbys.discard(pid)
    return list(dict.fromkeys(family([*offspring(tree), *adopted], tree)))


def offspring(tree: Tree) -> list[int]:
    """List the children of this process and, in a warm start, those of its standby."""
    return [pid for parent in (os.getpid(), *standbys) for pid in tree.get(parent, [])]


def family(roots: Iterable[int], tree: Tree) -> list[int]:
    """List these processes and all their descendants."""
    found = list(roots)
    for pid in found:
        found += tree.get(pid, [])
    return found


def process_tree() -> Tree:
    """Return the living children of every process on the node, less `spared` and `foreign`."""
    tree: Tree = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if (fields := stat(pid)) and pid not in spared and pid not in foreign:
            tree.setdefault(int(fields[PARENT]), []).append(pid)
    return tree


def graft_steps(tree: Tree, command: int) -> list[int]:
    """Add to `tree` the programs that the command has started with srun, under that srun.

    They are children of the scheduler's daemon, and are recognised by the task's variables, which
    they have inherited. Return them and their descendants.
    """
    marks, daemon = _task_marks(command), read(os.getppid(), "comm")
    daemons = [pid for pid in tree if read(pid, "comm") == daemon and _owner(pid) != os.getuid()]
    own = family([command], tree)
    for pid in [pid for each in daemons for pid in tree[each] if None not in marks]:
        if _task_marks(pid) == marks and pid not in own and command not in family([pid], tree):
            last = _last_argument(pid)
            waiting = (each for each in own if _last_argument(each) == last)
            tree.setdefault(next(waiting, command), []).append(pid)
    return [pid for pid in family([command], tree) if pid not in own]


def _last_argument(pid: int) -> str:
    return read(pid, "cmdline").removesuffix("\0").rpartition("\0")[2]


def _task_marks(pid: int) -> list[str | None]:
    return [variable(pid, name) for name in ("DISPATCH_STOP_FILE", "RANK")]


def _owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def stat(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat after the name, or [] if the process has ended.

    A zombie that still has threads has only lost its main thread, and counts as alive.
    """
    fields = read(pid, "stat").rpartition(")")[2].split()
    return fields if fields and (fields[STATE] != "Z" or fields[THREADS] != "1") else []


def is_fork(pid: int) -> bool:
    return any(int(flags) & FORKED_WITHOUT_EXEC for flags in stat(pid)[FLAGS : FLAGS + 1])


def read(pid: int, name: str) -> str:
    """Return the text of /proc/PID/NAME, or "" if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def readlink(pid: int, name: str) -> str:
    """Return the target of /proc/PID/NAME, or "" if it cannot be read."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def pipes(pid: int) -> set[str]:
    """Return the pipes that a process's stdout and stderr go to, each as `pipe:[INODE]`."""
    return {
        name for name in (readlink(pid, "fd/1"), readlink(pid, "fd/2")) if name.startswith("pipe:")
    }


def variable(pid: int, name: str) -> str | None:
    """Return an environment variable of a process, as it was when its program started."""
    _, found, rest = f"\0{read(pid, 'environ')}".partition(f"\0{name}=")
    return rest.partition("\0")[0] if found else None


def memory_cgroup(pid: int) -> str:
    """Return the directory of a process's memory cgroup, of version 1 or 2."""
    groups = dict(line.split(":", 2)[1:] for line in read(pid, "cgroup").splitlines())
    if "memory" in groups:
        return f"/sys/fs/cgroup/memory{groups['memory']}"
    return f"/sys/fs/cgroup{groups.get('', '/gone')}"


def cpu_time(pid: int) -> float:
    """Return the CPU seconds of all of a process's threads.

    The clock's id is computed as clock_getcpuclockid computes it.
    """
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        return 0


def ranks(command: int, tree: Tree) -> list[int]:
    """List the processes under a command to which a launcher has given a rank."""
    marks = ["TORCHELASTIC_RUN_ID"]
    if variable(command, "RANK") is None:
        marks.append("LOCAL_RANK")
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


def kill_all(find: Callable[[], list[int]] = descendants) -> None:
    """Send SIGKILL to the task's processes until none is left."""
    pause = 0.005
    while pids := find():
        send(pids, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 1)
