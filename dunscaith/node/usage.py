"""Measures the processor time and the memory of a task.

The kernel keeps each process's total of time and its peak of memory, so a sample now and then
misses little. Memory leaves out the page cache, which a job gives up when it needs the room.
"""

from __future__ import annotations

import os
import re
import resource
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Event, Lock, Thread

from dunscaith.node import processes
from dunscaith.node.gpus import Gpus

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# Seconds between samples. The wait is the task's age, between these two.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.5, 30
# Seconds between looks at the memory alone, which need no search for the task's processes.
GLANCE_INTERVAL = 2
# A warm start or a Pyxis image takes its last seconds with it, so its wait is this share of that.
ADOPTED_SHARE = 0.05
# A rate of processor use counts only if it has lasted so many seconds.
SHORTEST_RATE = 2
# The positions in /proc/PID/stat of a process's own times, and of its dead children's.
TIMES = slice(11, 15)
# What marks a cgroup that the scheduler has made for one step, and so holds nothing else.
STEP = "/step_"


class Meter:
    """`find` lists the task's processes, and `reading` is the JSON of a `policy.usage.Sample`."""

    def __init__(self, config: Config, find: Callable[[], list[int]]) -> None:
        self._config, self._find, self._lock, self._stop = config, find, Lock(), Event()
        self.gpus = Gpus(config["gpus"], config["idleAfter"])
        self._started_at: float | None = None
        # The processor seconds of each family of processes, by the first of them.
        self._seconds: dict[int, float] = {}
        # The time and the total at which the present rate began, and the highest rate.
        self._rate_from, self._peak_rate = (0.0, 0.0), 0.0
        # In bytes: each process's peak and the highest ever, and the task's peak.
        self._peaks: dict[int, int] = {}
        self._highest = self._peak = 0
        # The task's memory at the last sample, less that of its largest process.
        self._beside_largest = 0
        # The most of files that it has had mapped, which the kernel counts in a process's peak.
        self._mapped = 0
        # The task's cgroups at the last sample, and its processes that had none.
        self._cgroups, self._loose = set[str](), list[int]()
        self._fixed: Json = {}

    @property
    def reading(self) -> Json | None:
        if self._started_at is None:
            return None
        used = {"cpu": round(sum([*self._seconds.values()]), 2), "peak": self._peak}
        rate = {"peakCpus": round(self._peak_rate, 2)}
        return {**self._fixed, **used, **rate, "gpus": self.gpus.readings}

    def start(self, reads_gpus: bool) -> None:
        cgroup, cpus = _step_cgroup(os.getpid()), self._config["variables"].get("cpus", "")
        count = os.environ.get(cpus, "")
        self._fixed = {"cgroup": cgroup, "limit": _limit(cgroup)}
        self._fixed["cpus"] = int(count) if count.isdecimal() else None
        self._started_at = time.monotonic()
        self._rate_from = (self._started_at, 0)
        Thread(target=self._watch, args=[self._started_at], daemon=True).start()
        if reads_gpus:
            Thread(target=self.gpus.watch, args=[self._stop], daemon=True).start()

    def finish(self) -> None:
        """Stop sampling, and count the task's processes, which must all be dead."""
        self._stop.set()
        with suppress(ChildProcessError):
            while self._started_at and os.waitpid(-1, os.WNOHANG)[0]:
                pass
        self.sample([])

    def sample(self, pids: list[int]) -> None:
        """Measure these processes, and the shim's children that have exited."""
        if self._started_at is None:
            return
        with self._lock:
            exited = resource.getrusage(resource.RUSAGE_CHILDREN)
            self._add_time(pids, exited.ru_utime + exited.ru_stime)
            self._add_memory(pids, exited.ru_maxrss << 10)

    def add_exited(self, pid: int, seconds: float, peak: int) -> None:
        """Take the last totals of a family that is not the shim's, from its first process."""
        with self._lock:
            self._raise_time(pid, seconds)
            self._add_exited_peak(peak)

    def _watch(self, started_at: float) -> None:
        wait = SHORTEST_INTERVAL
        while not self._stop.wait(min(wait, GLANCE_INTERVAL)):
            if (wait := wait - GLANCE_INTERVAL) > 0:
                with self._lock:
                    self._peak = max(self._peak, self._in_use(_sizes(self._loose)))
                continue
            self.sample(self._find())
            wait = (time.monotonic() - started_at) * (ADOPTED_SHARE if processes.adopted else 1)
            wait = min(max(wait, SHORTEST_INTERVAL), LONGEST_INTERVAL)

    def _add_time(self, pids: list[int], exited: float) -> None:
        """Add up each family's time. A parent's includes that of the children it has waited for."""
        stats = {pid: fields for pid in pids if (fields := processes.stat(pid))}
        tree: processes.Tree = {}
        for pid, fields in stats.items():
            tree.setdefault(int(fields[processes.PARENT]), []).append(pid)

        def total(firsts: Iterable[int]) -> float:
            ticks = (each for pid in processes.family(firsts, tree) for each in stats[pid][TIMES])
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

        self._raise_time(own := os.getpid(), exited + total(tree.get(own, ())))
        for first in (pid for parent in tree.keys() - stats - {own} for pid in tree[parent]):
            self._raise_time(first, total([first]))
        (since, before), now = self._rate_from, (time.monotonic(), sum(self._seconds.values()))
        if now[0] - since > SHORTEST_RATE:
            self._peak_rate = max(self._peak_rate, (now[1] - before) / (now[0] - since))
            self._rate_from = now

    def _raise_time(self, first: int, seconds: float) -> None:
        self._seconds[first] = max(self._seconds.get(first, 0), seconds)

    def _add_memory(self, pids: list[int], exited_peak: int) -> None:
        """Take the memory in use, plus what each process has since freed of a new peak."""
        sizes = _sizes(pids)
        self._add_exited_peak(exited_peak)
        cgroups = {pid: _step_cgroup(pid) for pid in (os.getpid(), *sizes)}
        self._cgroups = {*filter(None, cgroups.values())}
        self._loose = [pid for pid in sizes if not cgroups[pid]]
        in_use = self._in_use(sizes)
        grown = (each for pid, each in sizes.items() if each.top > self._peaks.get(pid, 0))
        freed = sum(max(each.top - self._mapped - each.held, 0) for each in grown)
        self._peak = max(self._peak, in_use + freed)
        self._peaks = {pid: each.top for pid, each in sizes.items()}
        self._highest = max([self._highest, *self._peaks.values()])
        self._beside_largest = max(in_use - max((e.held for e in sizes.values()), default=0), 0)

    def _in_use(self, sizes: dict[int, _Size]) -> int:
        """Add up the cgroups, which count shared pages once, and the processes outside them."""
        groups = [*map(_in_cgroup, self._cgroups)]
        self._mapped = max([self._mapped, *(each.mapped for each in (*groups, *sizes.values()))])
        loose = [sizes[pid] for pid in self._loose if pid in sizes]
        return sum(each.held for each in (*groups, *loose))

    def _add_exited_peak(self, peak: int) -> None:
        """Count a process that has grown and exited since the last sample."""
        if peak > self._highest:
            self._highest = peak
            self._peak = max(self._peak, self._beside_largest + peak - self._mapped)


class _Size:
    """In bytes: what could not be given back, the files that are mapped, and the peak of both."""

    def __init__(self, held: int, mapped: int, top: int = 0) -> None:
        self.held, self.mapped, self.top = held, mapped, top


def _sizes(pids: list[int]) -> dict[int, _Size]:
    found = {}
    for pid in pids:
        figures = re.findall(r"(?:VmHWM|VmRSS|RssFile):\s+(\d+)", processes.read(pid, "status"))
        with suppress(ValueError):
            top, size, mapped = (int(each) << 10 for each in figures)
            found[pid] = _Size(size - mapped, mapped, top)
    return found


def _step_cgroup(pid: int) -> str:
    """Return the directory of a process's memory cgroup if that is a step's own, or else ""."""
    directory = processes.memory_cgroup(pid)
    return directory if STEP in directory and os.path.exists(f"{directory}/memory.stat") else ""


def _in_cgroup(directory: str) -> _Size:
    """Measure a cgroup, with its files in /dev/shm. Version 2 has names of its own."""
    text = f"\n{_read(f'{directory}/memory.stat')}"
    patterns = (r"\n(?:rss|anon|shmem) (\d+)", r"\n(?:mapped_file|file_mapped) (\d+)")
    return _Size(*(sum(map(int, re.findall(each, text))) for each in patterns))


def _limit(directory: str) -> int | None:
    """Return the lowest limit of memory from a step's cgroup up to its job's, if there is one."""
    paths = [directory] if directory else []
    for path in paths:
        paths += [os.path.dirname(path)] if STEP in path else []
    names = ("memory.max", "memory.limit_in_bytes")
    texts = (_read(f"{path}/{name}").strip() for path in paths for name in names)
    return min((int(each) for each in texts if each.isdecimal() and len(each) < 19), default=None)


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
