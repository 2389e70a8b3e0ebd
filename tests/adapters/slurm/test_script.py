"""sbatch's options and the batch script for a request."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from dunscaith.adapter import Handle, Request
from dunscaith_slurm.script import sbatch_options, script

REQUEST = Request(
    name="llama",
    token="01ARZ3NDEKTSV4RRFFQ69G5FAV-2",
    options={"partition": "gpu"},
    runtime=("/venv/bin/python", "-m", "dunscaith.runtime", "supervise"),
    script=Path("/records/job.sbatch"),
    log=Path("/records/batch.log"),
    work_dir="/projects/llama",
    command=("torchrun", "--nproc-per-node=8", "train.py", "two words"),
    nodes=4,
    gpus_per_node=8,
    workers_per_node=8,
    time_limit=timedelta(hours=36),
)


def test_the_script():
    assert script(REQUEST) == Path(__file__).with_name("llama.sbatch").read_text()


@pytest.mark.parametrize(
    ("changes", "present", "absent"),
    [
        ({"gpus_per_node": 0}, "--no-requeue", "--gres"),
        ({"options": {"gpuType": "h100"}}, "--gres=gpu:h100:8", "--gpus"),
        ({"options": {"gpuRequest": "gpus-per-node"}}, "--gpus-per-node=8", "--gres"),
        ({"options": {"gpuRequest": "none"}}, "--nodes=4", "--g"),
        ({"options": {"cpusPerNode": 64}}, "--cpus-per-task=64", "--ntasks-per-node=8"),
        ({"time_limit": timedelta()}, "--nodes=4", "--time"),
        ({"time_limit": timedelta(seconds=20)}, "--time=1", "--signal"),
        ({"requeueable": True}, "--requeue", "--no-requeue"),
        ({"spare_nodes": 1}, "--no-kill", "--nodes=4"),
        ({"options": {"exclude": ["a"]}, "exclude": ("b",)}, "--exclude=a,b", "--hold"),
        ({"options": {"sbatchArgs": ["--begin=noon"]}}, "--begin=noon", "--dependency"),
        ({"options": {"sbatchArgs": ["--beg=noon"]}, "first": False}, "--nodes=4", "--beg"),
        ({"follow_up": True, "after": Handle(id="7")}, "--dependency=afterany:7", "--gres"),
    ],
)
def test_the_options(changes, present, absent):
    options = sbatch_options(replace(REQUEST, **changes))
    assert present in options
    assert not any(option.startswith(absent) for option in options)
