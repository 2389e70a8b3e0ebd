"""What people bring from sbatch: its variables, and its options beside dunscaith's keys."""

import json

import pytest

from tests.cluster.handle import PYTHON
from tests.cluster.researcher import rule, story, trainer, trainer_line

# Keeps the first node out of the attempt, so that the spare stands in for it.
NOT_ON_N1 = {"healthCheck": ["sh", "-c", '[ "$(hostname)" != n1 ]'], "spareNodes": 1}
WITH_TMP = ["GresTypes=gpu,tmp", "NodeName=n[1-3] CPUs=4 RealMemory=4096 Gres=gpu:h100:2,tmp:20"]


def seen(job, *names, attempt=1):
    """By rank, the values of these variables."""
    return [[place["env"].get(name) for name in names] for place in job.await_training(attempt)]


def allocated(job):
    return job.me.cluster.run("scontrol", "show", "job", job.slurm_id).stdout


@pytest.mark.parametrize(
    ("slurm", "procs", "each", "step"),
    [
        ({"cpusPerNode": 3}, 0, 3, 3),
        ({"cpusPerNode": 3}, 2, 1, 3),
        ({"exclusive": True}, 2, 2, 4),
        ({"cpusPerNode": 4, "srunArgs": ["--cpus-per-task=2"]}, 0, 2, 2),
    ],
)
def test_a_task_is_told_its_share_of_the_cpus(me, cluster, slurm, procs, each, step):
    job = me.submit(trainer("train"), procsPerNode=procs, slurm=slurm)
    assert seen(job, "SLURM_CPUS_PER_TASK") == [[str(each)]] * (procs or 1)
    assert f" CPUs={step} " in cluster.run("scontrol", "show", "step", job.slurm_id + ".0").stdout


def test_a_restart_with_a_spare_is_told_of_its_own_nodes_and_can_call_srun(me, home):
    nested = '[ "$RANK" != 0 ] || srun --overlap hostname >journal/nested'
    keys = {"nodes": 2, "procsPerNode": 2, "gpusPerNode": 2, "resilience": NOT_ON_N1}
    job = me.submit(
        ["sh", "-c", f"{nested} && exec {trainer_line('done')}"],
        rule("launch-failed", "restart"),
        slurm={"cpusPerNode": 4, "memory": "1G"},
        **keys,
    )
    expected = {"CPUS_PER_TASK": "2", "NTASKS": "4", "NTASKS_PER_NODE": "2", "GPUS_ON_NODE": "2"}
    expected |= {"NNODES": "2", "JOB_NUM_NODES": "2", "MEM_PER_NODE": "1024"}
    expected |= {"NODELIST": "n[2-3]", "JOB_NODELIST": "n[2-3]"}
    names = [f"SLURM_{name}" for name in expected]
    assert seen(job, *names, attempt=2) == [list(expected.values())] * 4
    assert len((home / "journal/nested").read_text().split()) == 4


def test_each_role_is_told_of_its_own_resources(me):
    roles = [
        {"name": "small", "cpusPerNode": 3, "memory": "1G", "gpusPerNode": 2},
        {"name": "large", "cpusPerNode": 2, "memory": "2G"},
        {"name": "whole", "cpusPerNode": 4},
    ]
    job = me.submit(trainer("train"), nodes=3, slurm={"memory": "all"}, launch={"roles": roles})
    names = ("SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE", "JAX_LOCAL_DEVICE_IDS")
    small, large, whole = seen(job, *names)
    assert (small, large) == (["3", "1024", "0,1"], ["2", "2048", None])
    assert (whole[0], whole[1] in (None, "0", "4096")) == ("4", True)


def test_all_of_a_nodes_memory(me):
    job = me.submit(trainer("train"), slurm={"memory": "all"})
    job.await_training()
    assert "mem=4G" in allocated(job)
    assert "format" not in json.loads((job.record.paths.directory / "job.json").read_text())


@pytest.mark.parametrize(
    ("slurm", "keys", "named"),
    [
        ({"sbatchArgs": ["--dependency=singleton"]}, {}, "singleton"),
        ({"sbatchArgs": ["--gres=gpu:1"]}, {"gpusPerNode": 2}, "gpusPerNode"),
        ({"sbatchArgs": ["--gpus=2"]}, {}, "gpusPerNode: 2"),
        ({"sbatchArgs": ["--mem=0"]}, {}, "memory: all"),
        ({"memory": "all"}, {"resilience": {"growMemory": {"factor": 2, "max": "4G"}}}, "a size"),
    ],
)
def test_a_habit_that_would_go_wrong_is_refused(me, slurm, keys, named):
    me.write(["torchrun", "trainer.py"], slurm=slurm, **keys)
    answer = me.run("submit", "job.json", check=False)
    assert (answer.returncode, named in answer.stderr, me.queue()) == (2, True, [])


def test_a_total_that_agrees_gives_each_node_its_gpus(me):
    job = me.submit(trainer("done"), nodes=2, gpusPerNode=2, slurm={"sbatchArgs": ["--gpus=4"]})
    assert seen(job, "CUDA_VISIBLE_DEVICES", "SLURM_GPUS") == [["0,1", "4"]] * 2


def test_gpus_that_only_an_option_asks_for_are_counted_for_a_script(me):
    job = me.submit(trainer("done"), slurm={"sbatchArgs": ["--gpus=h100:2"]})
    assert seen(job, "CUDA_VISIBLE_DEVICES", "PET_NPROC_PER_NODE") == [["0,1", "2"]]


@pytest.mark.native
def test_a_task_that_is_bound_to_one_gpu_is_told_to_use_that_one(me):
    slurm = {"sbatchArgs": ["--gpus-per-task=1"]}
    job = me.submit(trainer("done"), gpusPerNode=2, procsPerNode=2, slurm=slurm)
    first, second = seen(job, "CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
    assert (first, second[0].isdecimal(), second[1]) == (["0", None], True, "0")


@pytest.mark.site(conf=WITH_TMP)
def test_another_resource_does_not_take_the_place_of_the_gpus(me):
    slurm = {"sbatchArgs": ["--gres=tmp:10"], "srunArgs": ["--gres=tmp:10"]}
    job = me.submit(trainer("train"), gpusPerNode=2, slurm=slurm)
    assert seen(job, "CUDA_VISIBLE_DEVICES") == [["0,1"]]
    assert "tmp:10" in allocated(job).replace("=", ":")


def test_set_gives_the_command_a_number_as_it_was_typed(me):
    command = [PYTHON, "-c", "import sys; print(*sys.argv[1:])", "lr"]
    job = me.submit(command, flags=("--set", "command.3=0.010", "--set", "command.4=1e-4"))
    assert story(job.await_end()) == ["succeeded", "none"]
    assert job.run("logs").stdout == "0.010 1e-4\n"
