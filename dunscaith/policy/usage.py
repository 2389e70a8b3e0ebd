"""What a job has used of its allocation, from its shims' samples. `Usage` is a public contract."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta

from pydantic import FiniteFloat

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Fact

# A GPU that has done nothing for this long, or for half of `idleAfter`, is worth a person's look.
LONG_IDLE = timedelta(minutes=15)
# Bytes of a GPU's memory that its driver may hold. A process that opens it takes more.
DRIVERS_MEMORY = 64 << 20


class GpuSample(Fact):
    id: str
    # The share of the time in which it has worked, and the seconds since it last did.
    busy: FiniteFloat
    idle: FiniteFloat
    # In bytes.
    peak: int
    total: int

    @property
    def is_used(self) -> bool:
        return self.busy > 0 or self.peak > DRIVERS_MEMORY


class Sample(Fact):
    """One shim's totals so far."""

    cpu: FiniteFloat
    peak_cpus: FiniteFloat
    peak: int
    # Shims that name the same cgroup have measured the same memory.
    cgroup: str
    # What the scheduler has given on its node, where the shim can tell.
    cpus: int | None
    limit: int | None
    gpus: tuple[GpuSample, ...]


class Usage(Fact):
    """What one attempt or several have used, beside what they had. Peaks are those of one node."""

    SHOWN = ("seconds", "cpu_seconds", "peak_memory_bytes", "gpu_utilization")

    seconds: FiniteFloat
    time_limit_seconds: FiniteFloat | None = None
    nodes: int = 1
    cpu_seconds: FiniteFloat
    peak_cpus: FiniteFloat = 0
    # On all nodes together, and on the largest.
    cpus: FiniteFloat | None = None
    cpus_per_node: int | None = None
    peak_memory_bytes: int
    memory_bytes: int | None = None
    gpus: FiniteFloat = 0
    # These are None unless each GPU could be read. The memory is that of one GPU.
    gpus_per_node: int | None = None
    gpu_utilization: FiniteFloat | None = None
    peak_gpus: int | None = None
    peak_gpu_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    # While it runs: how many GPUs have long been idle, and for how long all of those have.
    idle_gpus: int = 0
    idle_seconds: FiniteFloat = 0
    # Every task has given its last figures.
    is_final: bool = False

    @property
    def is_all_idle(self) -> bool:
        return self.idle_gpus >= self.gpus > 0


@frozen
class Asked:
    """What an attempt has asked for."""

    gpus: int
    memory_bytes: int | None
    time_limit: timedelta
    idle_after: timedelta | None


def combine(samples: Iterable[tuple[str, Sample]], asked: Asked, seconds: float) -> Usage | None:
    """Add up the samples of an attempt's shims, each of which comes with its node."""
    by_node = defaultdict[str, list[Sample]](list)
    for node, sample in samples:
        by_node[node].append(sample)
    if not (nodes := [*by_node.values()]):
        return None
    limit = max((each.limit or 0 for node in nodes for each in node), default=0)
    cpus = [max(each.cpus or 0 for each in node) for node in nodes]
    peak = max(map(_peak_memory, nodes))
    seconds = max(round(seconds, 2), 0.01)
    rates = (max(sum(s.peak_cpus for s in n), sum(s.cpu for s in n) / seconds) for n in nodes)
    usage = Usage(
        seconds=seconds,
        time_limit_seconds=asked.time_limit.total_seconds() or None,
        nodes=len(nodes),
        cpu_seconds=round(sum(each.cpu for node in nodes for each in node), 2),
        peak_cpus=round(max(rates), 2),
        cpus=sum(cpus) or None,
        cpus_per_node=max(cpus) or None,
        peak_memory_bytes=min(peak, limit or peak),
        memory_bytes=asked.memory_bytes or limit or None,
        gpus=asked.gpus,
    )
    gpus = [[*{gpu.id: gpu for each in node for gpu in each.gpus}.values()] for node in nodes]
    return _with_gpus(usage, gpus, min(LONG_IDLE, (asked.idle_after or 2 * LONG_IDLE) / 2))


def total(usages: Sequence[Usage]) -> Usage | None:
    """Add up the times of several attempts, and take the highest of their peaks."""
    if not usages:
        return None

    def highest(key: str) -> float | None:
        values = [getattr(each, key) for each in usages]
        return max((each for each in values if each is not None), default=None)

    seconds = sum(each.seconds for each in usages) or 1
    read = [
        (u.gpu_utilization, u.gpus * u.seconds) for u in usages if u.gpu_utilization is not None
    ]
    gpu_seconds = sum(weight for _, weight in read)
    sums = {
        "seconds": round(seconds, 2),
        "cpu_seconds": round(sum(each.cpu_seconds for each in usages), 2),
        "cpus": round(sum((each.cpus or 0) * each.seconds for each in usages) / seconds, 2) or None,
        "gpus": round(sum(each.gpus * each.seconds for each in usages) / seconds, 2),
        "gpu_utilization": round(sum(a * b for a, b in read) / gpu_seconds, 4)
        if gpu_seconds
        else None,
        "is_final": all(each.is_final for each in usages),
    }
    return usages[0].model_copy(update={key: highest(key) for key in Usage.model_fields} | sums)


def _peak_memory(samples: Sequence[Sample]) -> int:
    peaks = dict[object, int]()
    for at, each in enumerate(samples):
        peaks[each.cgroup or at] = max(peaks.get(each.cgroup or at, 0), each.peak)
    return sum(peaks.values())


def _with_gpus(usage: Usage, by_node: Sequence[Sequence[GpuSample]], long: timedelta) -> Usage:
    """Add the GPUs' figures, unless some GPU is unseen, which may be the one that works."""
    gpus = [gpu for node in by_node for gpu in node]
    if not gpus or len(gpus) < usage.gpus:
        return usage
    idle = [each.idle for each in gpus if each.idle >= long.total_seconds()]
    figures = {
        "gpus": float(len(gpus)),
        "gpus_per_node": max(map(len, by_node)),
        "gpu_utilization": round(sum(each.busy for each in gpus) / len(gpus), 4),
        "peak_gpus": max(sum(each.is_used for each in node) for node in by_node),
        "peak_gpu_memory_bytes": max(each.peak for each in gpus),
        "gpu_memory_bytes": max(each.total for each in gpus),
        "idle_gpus": len(idle),
        "idle_seconds": min(idle, default=0),
    }
    return usage.model_copy(update=figures)
