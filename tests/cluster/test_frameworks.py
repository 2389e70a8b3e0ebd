"""The ranks that the real accelerate, DeepSpeed, Lightning and JAX find."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.handle import PYTHON
from tests.cluster.researcher import rule, story
from tests.cluster.test_causes import preempt
from tests.cluster.test_habits import NOT_ON_N1, seen
from tests.cluster.test_images import WITH_PYTHON

pytestmark = pytest.mark.native

PATIENCE = 600
ACCELERATE = ["accelerate", "launch"]
FSDP = "distributed_type: FSDP\nnum_machines: 1\nnum_processes: 8\nsame_network: true\n"


@pytest.fixture(autouse=True)
def script(home):
    shutil.copy(Path(__file__).with_name("summing.py"), home)


def finish(me, command, *rules, **keys):
    job = me.submit(command, *rules, shell={"OMP_NUM_THREADS": "1"}, **{"nodes": 2} | keys)
    assert job.await_end(PATIENCE)["state"] == "succeeded"
    return job


def sums(job, world):
    """Each rank's findings in the last attempt, once they are seen to agree."""
    found = job.marks(job.state.attempt.number, "sum")
    assert [(each["world"], each["total"]) for each in found] == [
        (world, sum(range(world)))
    ] * world
    return found


def ranks(job, *names):
    return [" ".join(map(str, each)) for each in seen(job, "RANK", "WORLD_SIZE", *names)]


def test_accelerate_with_no_flags_sums_over_two_nodes_of_which_one_was_spare(me):
    command, again = [*ACCELERATE, "summing.py", "accelerate"], rule("launch-failed", "restart")
    job = finish(me, command, again, gpusPerNode=2, resilience=NOT_ON_N1)
    assert [each["node"] for each in sums(job, 4)] == ["n2", "n2", "n3", "n3"]


def test_accelerate_takes_its_own_count_and_the_c10d_backend(me):
    flags = ["--multi-gpu", "--num-processes", "4", "--rdzv_backend=c10d", "--same_network"]
    job = finish(me, ["accelerate-launch", *flags, "trainer.py", "done"])
    assert ranks(job, "LOCAL_RANK") == ["0 4 0", "1 4 1", "2 4 0", "3 4 1"]


def test_accelerate_keeps_the_fsdp_of_a_default_config_that_only_the_setup_shows(me):
    (me.directory("hf/accelerate") / "default_config.yaml").write_text(FSDP)
    launch = {"setup": ["export HF_HOME=$PWD/hf"], "launcher": "torchrun"}
    job = finish(me, [*ACCELERATE, "trainer.py", "done"], launch=launch)
    assert ranks(job, "ACCELERATE_USE_FSDP") == ["0 2 true", "1 2 true"]


@pytest.mark.parametrize(
    ("config", "nodes", "expected"),
    [
        ('{"distributed_type": "MULTI_GPU", "num_processes": 3}', 1, ["0 3", "1 3", "2 3"]),
        ("distributed_type: 'NO'", 1, ["0 1"]),
        ("distributed_type: MULTI_CPU\nuse_cpu: true", 2, ["0 4", "1 4", "2 4", "3 4"]),
    ],
)
def test_accelerate_with_a_config_file(me, home, config, nodes, expected):
    (home / "own.yaml").write_text(config)
    command = [PYTHON, "-m", "accelerate.commands.launch", "--config_file", "own.yaml"]
    job = finish(me, [*command, "trainer.py", "done"], nodes=nodes, gpusPerNode=2)
    found = [place["env"] for place in job.marks(1, "started")]
    assert [f"{env['RANK']} {env['WORLD_SIZE']}" for env in found] == expected
    assert (found[0].get("ACCELERATE_USE_CPU") == "true") == ("use_cpu" in config)


def test_accelerate_with_a_flag_for_fsdp_names_the_rank_that_fails_and_restarts(me):
    command = [*ACCELERATE, "--use_fsdp", "trainer.py", "crash:7@1", "done"]
    job = finish(me, command, rule("non-zero-exit", "restart"))
    first = job.status()["attempts"][0]
    assert (first["failure"]["rank"], first["exitCode"]) == (1, 7)
    assert ranks(job, "ACCELERATE_USE_FSDP") == ["0 2 true", "1 2 true"]


def test_accelerate_on_the_cpu_passes_the_tasks_ranks_on(me):
    assert ranks(finish(me, [*ACCELERATE, "--cpu", "trainer.py", "done"])) == ["0 2", "1 2"]


@pytest.mark.usefixtures("images")
def test_accelerate_in_an_image_counts_within_its_role(me):
    command = [f"{sys.prefix}/bin/accelerate", "launch", "trainer.py", "done"]
    roles = [{"name": "idle", "command": ["true"]}, {"name": "learn", "replicas": 2}]
    launch = {"image": "small", "volumes": WITH_PYTHON, "roles": roles}
    job = finish(me, command, nodes=3, launch=launch, slurm={"cpusPerNode": 4})
    found = [place["env"] for place in job.marks(1, "started")]
    assert [(env["RANK"], env["WORLD_SIZE"]) for env in found] == [("0", "2"), ("1", "2")]


def test_an_absent_accelerate_fails_the_launch(me):
    job = me.submit(["/absent/accelerate", "launch", "trainer.py"], gpusPerNode=2)
    assert story(job.await_end()) == ["failed", "launch-failed"]


@pytest.mark.extras
def test_accelerate_starts_deepspeed_without_ssh(me):
    job = finish(me, [*ACCELERATE, "--use_deepspeed", "trainer.py", "done"])
    assert ranks(job, "ACCELERATE_USE_DEEPSPEED") == ["0 2 true", "1 2 true"]


@pytest.mark.extras
def test_deepspeed_sums_over_two_nodes_of_which_one_was_spare(me):
    command, again = ["deepspeed", "summing.py", "deepspeed"], rule("launch-failed", "restart")
    job = finish(me, command, again, gpusPerNode=2, resilience=NOT_ON_N1)
    assert [each["node"] for each in sums(job, 4)] == ["n2", "n2", "n3", "n3"]


@pytest.mark.extras
def test_deepspeed_keeps_to_the_gpu_that_the_job_was_given(me):
    keys = {"nodes": 1, "gpusPerNode": 1, "slurm": {"exclude": "n[2-3]"}}
    me.submit(["sleep", str(PATIENCE)], **keys).await_state("running")
    job = finish(me, ["ds", "--num_gpus", "1", "--no_local_rank", "trainer.py", "done"], **keys)
    assert ranks(job, "CUDA_VISIBLE_DEVICES") == ["0 1 1"]


@pytest.mark.parametrize(
    "launcher",
    [ACCELERATE, pytest.param(["deepspeed", "--no_local_rank"], marks=pytest.mark.extras)],
    ids=["accelerate", "deepspeed"],
)
def test_a_launchers_workers_save_on_one_signal_when_preempted(me, cluster, launcher):
    keys = {"nodes": 2, "procsPerNode": 2, "slurm": {"partition": "grace"}}
    job = me.submit([*launcher, "trainer.py", "save:2"], **keys)
    job.await_training(timeout=PATIENCE)
    preempt(cluster)
    assert story(job.await_end()) == ["failed", "preempted"]
    assert len(job.marks(1, "saved")) == 4
    assert [job.stop_signals(1, rank) for rank in range(4)] == [["SIGTERM"]] * 4


def test_lightning_sums_over_two_nodes_of_which_one_was_spare(me):
    command, again = [PYTHON, "summing.py", "lightning"], rule("launch-failed", "restart")
    keys = {"procsPerNode": 2, "env": {"DEVICES": "2"}, "slurm": {"memory": "2G"}}
    keys["name"] = "interactive"  # which Lightning would take for a job that srun did not start
    job = finish(me, command, again, resilience=NOT_ON_N1, **keys)
    assert [each["node"] for each in sums(job, 4)] == ["n2", "n2", "n3", "n3"]


@pytest.mark.extras
@pytest.mark.parametrize(("procs", "devices"), [(0, ["0,1"] * 2), (2, ["0", "1"] * 2)])
def test_jax_sums_on_its_share_of_the_gpus_before_and_after_a_restart(me, procs, devices):
    again = rule("launch-failed non-zero-exit", "restart")
    keys = {"procsPerNode": procs, "gpusPerNode": 2, "resilience": NOT_ON_N1}
    job = finish(me, [PYTHON, "summing.py", "jax", "2"], again, **keys)
    assert story(job.status())[1:] == ["launch-failed restart", "non-zero-exit restart", "none"]
    assert [each["env"]["SEEN_BY_JAX"] for each in sums(job, len(devices))] == devices
