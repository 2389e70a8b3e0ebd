"""What would be enough next time, from what attempts have used."""

from datetime import timedelta

import pytest

from dunscaith.engine.request import count_gpus
from dunscaith.policy.usage import Asked, GpuSample, Sample, Usage, combine
from dunscaith.query.usage import fit
from tests.records.making import resolved

G = 1 << 30
SLURM = "--set extensions.slurm."
ASKS = {"options": {"cpusPerNode": 16, "memory": "64G"}, "memory": 65536}
FULL = {"peak_cpus": 15, "peak_memory_bytes": 60 * G, "seconds": 30_000, "is_final": True}


def used(**changes):
    had = {"cpus_per_node": 16, "memory_bytes": 64 * G, "time_limit_seconds": 36_000}
    return Usage(cpu_seconds=1, **had | FULL | changes)


CASES = {
    "all is used": (ASKS, {}, None),
    "memory": (ASKS, {"peak_memory_bytes": 8 * G}, f"{SLURM}memory=11G"),
    "CPUs": (ASKS, {"peak_cpus": 3}, f"{SLURM}cpusPerNode=4"),
    "a CPU for each worker": (
        ASKS | {"workersPerNode": 8},
        {"peak_cpus": 1},
        f"{SLURM}cpusPerNode=8",
    ),
    "time": (ASKS, {"seconds": 3600}, "--set timeLimit=1h30m"),
    "time for the save": (
        ASKS | {"resilience": {"grace": "10m"}},
        {"seconds": 3600},
        "--set timeLimit=1h40m",
    ),
    "no limit to lower": (ASKS, {"seconds": 60, "time_limit_seconds": None}, None),
    "GPUs": (ASKS, {"gpus_per_node": 4, "peak_gpus": 1}, "--set gpusPerNode=1"),
    "GPUs with a worker each": (
        ASKS | {"workersPerNode": 4},
        {"gpus_per_node": 4, "peak_gpus": 1},
        None,
    ),
    "GPUs that no sample saw in use": (
        ASKS,
        {"gpus_per_node": 4, "peak_gpus": 0},
        "--set gpusPerNode=1",
    ),
    "GPUs that an option names": (
        {**ASKS, "options": {"sbatchArgs": ["--gres=gpu:4"]}},
        {"gpus_per_node": 4, "peak_gpus": 1},
        None,
    ),
    "GPUs beside another resource": (
        {**ASKS, "options": {"directives": ["--gres=gpu:4,lscratch:100"]}},
        {"gpus_per_node": 4, "peak_gpus": 1},
        None,
    ),
    "no more memory than it had": (
        {"options": {"cpusPerNode": 16}},
        {"peak_cpus": 3},
        f"{SLURM}cpusPerNode=4 {SLURM}memory=64G",
    ),
    "GPUs that were not read": (ASKS, {"gpus_per_node": 4}, None),
    "the site's defaults": ({}, {"peak_cpus": 1, "peak_memory_bytes": G}, None),
    "memory that goes with the CPUs": (
        {"options": {"cpusPerNode": 16}},
        {"peak_cpus": 3, "peak_memory_bytes": 40 * G},
        f"{SLURM}cpusPerNode=4 {SLURM}memory=51G",
    ),
    "memory by the CPU": (
        {"options": {"sbatchArgs": ["--comment=x", "--mem-per-cpu=4G"]}},
        {"peak_memory_bytes": 12 * G},
        f"{SLURM}sbatchArgs.1=--mem-per-cpu=1G",
    ),
    "a whole node": (
        {**ASKS, "options": {"cpusPerNode": 16, "exclusive": True}},
        {"peak_cpus": 1},
        None,
    ),
    "nodes that Slurm has chosen": (
        {**ASKS, "options": {"memory": "64G", "directives": ["--gpus=8"]}},
        {"nodes": 2, "gpus_per_node": 4, "peak_gpus": 2, "peak_memory_bytes": G, "seconds": 3600},
        "--set timeLimit=1h30m",
    ),
    "a step that is not measured": (
        ASKS | {"launch": {"prepareJob": ["tokenize"]}},
        {"peak_memory_bytes": G},
        None,
    ),
}


@pytest.mark.parametrize(("job", "usage", "flags"), CASES.values(), ids=CASES)
def test_the_flags(job, usage, flags):
    assert fit(resolved(**job), [[used(**usage)]]) == flags


def test_the_largest_member_and_all_of_a_jobs_attempts_count():
    small, large = (used(peak_memory_bytes=n * G, seconds=3600) for n in (1, 8))
    flags = fit(resolved(**ASKS), [[small, small], [large]])
    assert flags == f"{SLURM}memory=11G --set timeLimit=3h"


@pytest.mark.parametrize("other", [[], [None], [used(is_final=False, seconds=1)]])
def test_a_member_that_was_not_measured_to_its_end_leaves_no_flags(other):
    assert fit(resolved(**ASKS), [[used(peak_memory_bytes=G, seconds=60)], other]) is None


@pytest.mark.parametrize(
    ("directives", "count"),
    [
        ("--gres=gpu:2", 6),
        ("--gpus=a100:5", 5),
        ("--ntasks=4 --gpus-per-task=2", 8),
        ("--ntasks=4 --tres-per-task=cpu=2,gres/gpu=1", 4),
        ("--ntasks-per-node=2 --gpus-per-task=1", 6),
        ("--sockets-per-node=2 --gpus-per-socket=2", 12),
    ],
)
def test_a_scripts_gpus_are_counted_as_it_has_asked_for_them(directives, count):
    keys = {"launch": {"launcher": "batch"}, "options": {"directives": directives.split()}}
    assert count_gpus(resolved(nodes=3, gpusPerNode=2, **keys)) == count


def sample(*idle, cgroup="", peak=G):
    gpus = [GpuSample(id=str(at), busy=0, idle=n, peak=0, total=G) for at, n in enumerate(idle)]
    return Sample(cpu=10, peak_cpus=1, peak=peak, cgroup=cgroup, cpus=4, limit=None, gpus=gpus)


def combined(*samples, gpus=0):
    return combine(samples, Asked(gpus, None, timedelta(), None), 100)


def test_tasks_add_up_on_a_node_unless_they_have_measured_one_cgroup():
    apart = combined(("n1", sample()), ("n1", sample()), ("n2", sample()))
    assert (apart.peak_memory_bytes, apart.cpu_seconds, apart.cpus) == (2 * G, 30, 8)
    assert combined(*[("n1", sample(cgroup="/step_0"))] * 2).peak_memory_bytes == G


@pytest.mark.parametrize(
    ("idle", "count", "is_all"),
    [((1000, 2000), 2, True), ((1000, 5), 1, False), ((1000,), 0, False), ((800, 800), 0, False)],
    ids=["both", "one works", "one is unseen", "not for long"],
)
def test_idle_gpus(idle, count, is_all):
    usage = combined(("n1", sample(*idle)), gpus=2)
    assert (usage.idle_gpus, usage.is_all_idle) == (count, is_all)
