"""Puts a job's usage into words, for `status`, `report` and the page."""

from collections.abc import Iterator

from dunscaith.cli.text import field
from dunscaith.policy.usage import Usage
from dunscaith.spec.duration import span

FIT = "Next time, this would be enough"
COLUMNS = ("CPUs busy", "Peak memory", "GPUs busy")


def usage_lines(usage: Usage | None, scope: str) -> Iterator[str]:
    """Yield the lines of `status` for CPUs, memory and GPUs. `scope` says whose peak it is."""
    if usage is None:
        return
    seconds = span(usage.cpu_seconds) if usage.cpu_seconds >= 1 else "less than 1s"
    in_all = f"for {seconds} of CPU time in all"
    yield from field("CPUs", f"{cpus(usage)} busy on average, {in_all}")
    yield from field("Memory", f"{memory(usage)} used at the peak, {scope}")
    if usage.gpu_utilization is not None:
        peak = _of(size(usage.peak_gpu_memory_bytes), size(usage.gpu_memory_bytes))
        text = f"{gpus(usage)} busy on average, with {peak} of GPU memory at the peak"
        if unused := (usage.gpus_per_node or 0) - (usage.peak_gpus or 0):
            text += f"; {unused} of each node's {usage.gpus_per_node} never used"
        yield from field("GPUs", text)
    elif usage.gpus:
        reason = "nvidia-smi has not read every GPU"
        yield from field("GPUs", f"{usage.gpus:g}, whose use is unknown: {reason}")


def fit_lines(flags: str | None) -> list[str]:
    return [f"{FIT}:", f"  {flags}"] if flags else []


def cells(usage: Usage) -> tuple[str, str, str]:
    return cpus(usage), memory(usage), gpus(usage)


def cpus(usage: Usage) -> str:
    busy = usage.cpu_seconds / usage.seconds
    return _of(f"{busy:.{2 if busy < 10 else 0}f}", usage.cpus and f"{usage.cpus:g}")


def memory(usage: Usage) -> str:
    return _of(size(usage.peak_memory_bytes), usage.memory_bytes and size(usage.memory_bytes))


def gpus(usage: Usage) -> str:
    if usage.gpu_utilization is None:
        return "unknown" if usage.gpus else "-"
    busy = usage.gpu_utilization * usage.gpus
    return f"{busy:.{2 if busy < 10 else 0}f} of {usage.gpus:g}"


def size(count: int | None) -> str:
    """Format bytes as Slurm writes sizes."""
    mebibytes = (count or 0) / 2**20
    if mebibytes < 1000:
        return f"{mebibytes:.0f}M"
    return f"{round(mebibytes / 1024, 1 if mebibytes < 100 * 1024 else 0):g}G"


def _of(used: str, had: object) -> str:
    return f"{used} of {had}" if had else used
