"""Adds what a job or a sweep has used to its status, and the `--set` flags that would be enough."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from dunscaith.adapter import Adapter, find_adapter
from dunscaith.engine.describe import JobStatus, describe_idle
from dunscaith.policy.sizing import Size, is_worthwhile, needed
from dunscaith.policy.usage import Usage, total
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.usage import read_usage
from dunscaith.spec.duration import format_duration
from dunscaith.spec.words import State


def usages(record: Record) -> list[Usage | None]:
    """Read the usage of each of a job's attempts."""
    return [
        read_usage(record.disk, record.paths.attempt(each.number), is_running=not each.end)
        if each.claim
        else None
        for each in record.state.attempts
    ]


def with_usage(record: Record, status: JobStatus) -> JobStatus:
    found = usages(record)
    pairs = zip(status.attempts, found, strict=True)
    update = {
        "attempts": tuple(attempt.model_copy(update={"usage": each}) for attempt, each in pairs),
        "usage": total([*filter(None, found[record.state.first_attempt - 1 :])]),
        "idle": idle_now(record),
        "fit": job_fit(record, found),
    }
    return status.model_copy(update=update)


def idle_now(record: Record) -> str:
    """Say which of a running job's GPUs have long been idle, if any have."""
    paths, is_running = (
        record.paths.attempt(len(record.state.attempts)),
        record.state.state is State.RUNNING,
    )
    usage = read_usage(record.disk, paths, is_running=True) if is_running else None
    if not (usage and usage.idle_gpus):
        return ""
    return describe_idle(usage.idle_gpus, usage.gpus, usage.idle_seconds)


def job_fit(record: Record, found: Sequence[Usage | None]) -> str | None:
    """Return the flags for a job that has succeeded. Any other may not have reached its peak."""
    return fit(record.next_job, [found]) if record.state.state is State.SUCCEEDED else None


def fit(job: ResolvedJob, found: Sequence[Sequence[Usage | None]]) -> str | None:
    """Return the flags that fit each of these whole runs of a job, if they would save anything."""
    if not all(run and run[-1] and run[-1].is_final for run in found):
        return None
    runs = [[*filter(None, run)] for run in found]
    warning = max(job.resilience.grace or timedelta(), _script_lead(job))
    size = needed(runs, job.workers_per_node, warning)
    if size is None or job.roles or job.stays_up or job.server:
        return None
    last = [each[-1] for each in runs]
    adapter = find_adapter(job.adapter)
    changes = [*_resources(adapter, job, size, last)]
    time = max(size.time, adapter.shortest_time(job.options))
    limits = [each.time_limit_seconds for each in last]
    if is_worthwhile(time.total_seconds(), limits):
        changes.append(f"timeLimit={format_duration(time)}")
    return " ".join(f"--set {each}" for each in changes) or None


def _script_lead(job: ResolvedJob) -> timedelta:
    return job.script_warning.lead if job.script_warning else timedelta()


def _resources(
    adapter: Adapter, job: ResolvedJob, size: Size, last: Sequence[Usage]
) -> Iterator[str]:
    """Yield the assignments for the GPUs, the CPUs and the memory of a node."""
    launch, prefix = job.launch, f"extensions.{adapter.namespace.name}."
    if launch.prepare_job or launch.prepare_node or job.resilience.preload:
        return  # these run in steps of their own, which are not measured
    if any(each.nodes != job.nodes for each in last):
        return  # the scheduler has chosen its nodes, and would spread a smaller job differently
    had_cpus = [each.cpus_per_node for each in last]
    cpus = (
        adapter.ask_for_cpus(job.options, size.cpus) if is_worthwhile(size.cpus, had_cpus) else None
    )
    # With fewer workers it would be another training, and a script keeps the GPUs that it names.
    fewest = job.workers_per_node if job.is_batch or job.workers_per_node > 1 else 0
    had_gpus = min(each.gpus_per_node or 0 for each in last)
    is_fewer = size.gpus is not None and fewest <= size.gpus < had_gpus
    lowers_gpus = is_fewer and adapter.takes_gpu_count(job.options)
    count = size.cpus if cpus else min(each or 0 for each in had_cpus)
    had_memory = [each.memory_bytes for each in last]
    mebibytes = min([size.memory, *(each >> 20 for each in had_memory if each)])
    memory = adapter.ask_for_memory(job.options, mebibytes, count)
    is_lower = is_worthwhile(size.memory << 20, had_memory)
    # Unless a job names an amount of memory, it gets less with fewer CPUs or GPUs.
    is_pinned = not job.memory and (bool(cpus) or lowers_gpus)
    if is_pinned and not memory:
        return
    if lowers_gpus:
        yield f"gpusPerNode={size.gpus}"
    if cpus:
        yield prefix + cpus
    if memory and (is_pinned or (is_lower and adapter.names_memory(job.options))):
        yield prefix + memory
