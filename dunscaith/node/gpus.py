"""Samples the use of a task's own GPUs, with nvidia-smi.

A driver that hangs or crashes must not take the shim with it, so NVML is not loaded here. With
--gpus-per-task a script's monitor has only one task's GPUs, so each `step_task` reads its own.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from threading import Event, Lock

from dunscaith.node import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

FIELDS = "index,uuid,utilization.gpu,memory.used,memory.total"
QUERY = ("nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits")
# All in seconds. A sample covers a second at most, so an idle GPU is looked at more often.
SHORTEST_INTERVAL, IDLE_INTERVAL, BUSY_INTERVAL = 0.5, 5, 30
QUERY_TIMEOUT = 30
# A longer gap between two samples is a pause of the whole job, or a time without answers.
LONGEST_GAP = 3 * BUSY_INTERVAL
# So many samples in a row must show no work before `idleAfter` ends an attempt.
LEAST_IDLE_SAMPLES = 20


class Gpu:
    """What the samples of one GPU add up to."""

    def __init__(self, uuid: str) -> None:
        self._uuid, self._sampled_at = uuid, time.monotonic()
        self._seconds = self._busy = self.idle = 0.0
        self._used = self._peak = self._total = 0

    def add(self, percent: int, used: int, total: int) -> None:
        """Add a sample, with its memory in mebibytes. A change of memory counts as work too."""
        now = time.monotonic()
        gap, self._sampled_at = now - self._sampled_at, now
        is_idle = not percent and used == self._used and gap < LONGEST_GAP
        self.idle = self.idle + gap if is_idle else 0
        weight = min(gap, LONGEST_GAP)
        self._seconds, self._busy = self._seconds + weight, self._busy + weight * percent / 100
        self._used, self._peak, self._total = used, max(self._peak, used), total

    def lose_sight(self) -> None:
        self.idle, self._used = 0, -1

    def reading(self) -> Json:
        """Return the JSON of a `policy.usage.GpuSample`."""
        return {
            "id": self._uuid,
            "busy": round(self._busy / self._seconds, 6) if self._seconds else 0,
            "seconds": round(self._seconds, 2),
            "idle": round(self.idle, 1),
            "peak": self._peak << 20,
            "total": self._total << 20,
        }


class Gpus:
    """`count` is the number of GPUs that the job has asked for on this node, if it names one."""

    def __init__(self, count: int, idle_after: float | None) -> None:
        self._count, self._idle_after = count, idle_after
        self._visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus: dict[str, Gpu] = {}
        self._made_at = time.monotonic()
        # What the tasks of a script's steps have read, by process. The totals are those that ended.
        self._tasks: dict[int, list[Json]] = {}
        self._totals: list[Json] = []
        self._lock, self.readings = Lock(), list["Json"]()

    @property
    def sees_all(self) -> bool:
        """Whether this process is sure to have all the job's GPUs on its node, not one task's."""
        return self._visible is not None and 0 < self._count <= len(self._visible.split(","))

    def add_task(self, pid: int, readings: list[Json]) -> None:
        with self._lock:
            self._tasks[pid] = readings
            self._publish()

    def end_task(self, pid: int) -> None:
        """Keep a task's figures. Nobody watches its GPUs now, so they do not count as idle."""
        with self._lock:
            if ended := self._tasks.pop(pid, None):
                self._totals = [
                    each | {"idle": 0} for each in self._joined([*self._totals, *ended])
                ]
                self._publish()

    def _publish(self) -> None:
        running = [each for readings in self._tasks.values() for each in readings]
        idle = {each["id"]: each["idle"] for each in sorted(running, key=lambda e: -e["idle"])}
        others = self._joined([*self._totals, *running])
        found = {each["id"]: each | {"idle": idle.get(each["id"], 0)} for each in others}
        self.readings = [
            *(found | {key: gpu.reading() for key, gpu in self._gpus.items()}).values()
        ]

    def _joined(self, readings: list[Json]) -> list[Json]:
        """Add up several tasks' readings of each GPU, over all the time since the start."""
        seconds, found = time.monotonic() - self._made_at, dict[str, "Json"]()
        for each in readings:
            before = found.get(each["id"], {"busy": 0, "peak": 0})
            busy = min(before["busy"] + each["busy"] * each["seconds"] / seconds, 1)
            peak = max(before["peak"], each["peak"])
            found[each["id"]] = each | {"busy": busy, "seconds": seconds, "peak": peak}
        return [*found.values()]

    def watch(self, stop: Event, on_sample: Callable[[], object] = lambda: None) -> None:
        """Sample until `stop` is set. Return at once on a node with no GPU of ours."""
        started, wait = time.monotonic(), SHORTEST_INTERVAL
        while (self._count or self._visible) and not stop.wait(wait):
            try:
                self._add(_query())
            except FileNotFoundError:
                return
            except OSError:
                self._add("")
            on_sample()
            is_idle = any(each.idle for each in self._gpus.values())
            wait = min(time.monotonic() - started, IDLE_INTERVAL if is_idle else BUSY_INTERVAL)
            if self._idle_after:
                wait = max(min(wait, self._idle_after / LEAST_IDLE_SAMPLES), SHORTEST_INTERVAL)

    def _add(self, text: str) -> None:
        """Take in nvidia-smi's answer. A GPU that gives no figures, as under MIG, is not idle."""
        rows = [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]
        rows = [row for row in rows if len(row) == len(FIELDS.split(",")) and row[0].isdecimal()]
        silent = dict(self._gpus)
        with self._lock:
            for _, uuid, *figures in self._own(rows):
                if all(map(str.isdecimal, figures)):
                    self._gpus.setdefault(uuid, Gpu(uuid)).add(*map(int, figures))
                    silent.pop(uuid, None)
            for gpu in silent.values():
                gpu.lose_sight()
            self._publish()

    def _own(self, rows: list[list[str]]) -> list[list[str]]:
        """Pick the job's GPUs. nvidia-smi lists other jobs' too, unless a cgroup hides them."""
        if self._visible is None:
            return rows if len(rows) == self._count else []
        names = [name.strip() for name in self._visible.split(",")]
        if all(map(str.isdecimal, names)) and len(rows) == len(names):
            return rows
        uuids = tuple(name for name in names if name.startswith("GPU-"))
        return [row for row in rows if row[0] in names or row[1].startswith(uuids)]


def is_query(pid: int) -> bool:
    return QUERY[1] in processes.read(pid, "cmdline")


def _query() -> str:
    """Run nvidia-smi as no part of the task, so that it is neither signalled nor waited for."""
    null = subprocess.DEVNULL
    with subprocess.Popen(QUERY, stdin=null, stdout=subprocess.PIPE, stderr=null) as process:
        processes.foreign.add(process.pid)
        try:
            output, _ = process.communicate(timeout=QUERY_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            output = b""
    processes.foreign.discard(process.pid)
    return output.decode(errors="replace")
