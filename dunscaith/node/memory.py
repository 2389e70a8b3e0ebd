"""Tells whether the kernel has killed for memory in a step other than the task's own.

A warm start runs in its standby's step, and a Pyxis container in a step of its own. The scheduler
lays a kill there to that step, and not to the attempt.
"""

import os
import re
from contextlib import suppress

from dunscaith.node import processes

# What the launcher of a container's step prints, by which time that step's cgroup is gone.
KILLED = re.compile(r"^\w+: error: \S+: task 0: Out Of Memory$", re.MULTILINE)


class MemoryKills:
    def __init__(self) -> None:
        # By the file that counts a cgroup's kills, what it said when the task came there.
        self._before: dict[str, int] = {}
        self._has_seen = False

    def follow(self, pid: int) -> None:
        """Watch the cgroup of this process from now on."""
        if (path := _counter(pid)) != _counter(os.getpid()):
            self._before = {path: _count(path)} | self._before

    def look(self) -> bool:
        """Return whether there has been a kill. Call it before the cgroup goes."""
        self._has_seen |= any(_count(path) > count for path, count in self._before.items())
        return self._has_seen

    def is_told_in(self, log: str) -> bool:
        return bool(self._before and KILLED.search(log))


def _counter(pid: int) -> str:
    """Find the file with the kernel's count for a process's cgroup, of version 1 or 2."""
    groups = dict(line.split(":", 2)[1:] for line in processes.about(pid, "cgroup").splitlines())
    if "memory" in groups:
        return f"/sys/fs/cgroup/memory{groups['memory']}/memory.oom_control"
    return f"/sys/fs/cgroup{groups.get('', '/gone')}/memory.events"


def _count(path: str) -> int:
    with suppress(OSError), open(path) as file:
        return sum(map(int, re.findall(r"^oom_kill (\d+)", file.read(), re.MULTILINE)))
    return 0
