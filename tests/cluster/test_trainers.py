"""The examples for Trainer, Lightning and accelerate, each preempted on two nodes."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster.handle import wait_for
from tests.cluster.researcher import story
from tests.cluster.test_causes import preempt

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 200
PATIENT = "PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=120"

pytestmark = [pytest.mark.native, pytest.mark.site(conf=[PATIENT])]


def steps(log):
    """Trainer logs the epoch, which has 16 steps."""
    epochs = re.findall(r"^\{'loss'.*'epoch': '?([\d.]+)", log, re.MULTILINE)
    numbers = re.findall(r"^step (\d+) loss", log, re.MULTILINE)
    return [round(float(epoch) * 16) for epoch in epochs] + list(map(int, numbers))


def train_through_a_preemption(me, cluster, name):
    work = me.directory(name)
    shutil.copy(EXAMPLES / name / "train.py", work)
    shutil.copy(Path(__file__).with_name("late.py"), work)
    keys = yaml.safe_load((EXAMPLES / name / "job.yaml").read_text())
    keys["command"].insert(1, "late.py")
    keys["extensions"] = [{"namespace": "slurm", "partition": "spot"}]
    (work / "job.yaml").write_text(yaml.safe_dump(keys).replace("true:", "on:"))
    job = me.job(me.run("submit", "job.yaml", cwd=work).stdout)

    def log(attempt):
        paths = job.record.paths.attempt(attempt).logs.glob("*.rank-0.log")
        return "".join(path.read_text() for path in paths)

    wait_for(lambda: len(steps(log(1))) >= 3 or job.state.finished, "three steps", 600)
    preempt(cluster)
    assert story(job.await_end(600)) == ["succeeded", "preempted resubmit", "none"]
    assert (work / "held-back").exists()
    assert steps(log(1)) + steps(log(2)) == list(range(1, STEPS + 1))
    assert steps(log(2))
    reports = job.record.paths.attempt(1).directory.glob("ends/task-*.json")
    assert ["exited-zero" in path.read_text() for path in reports] == [True, True]
    return work


def test_trainer_ends_with_the_weights_of_an_uninterrupted_run(me, cluster):
    work = train_through_a_preemption(me, cluster, "trainer")
    torchrun = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "train.py")
    # Outside dunscaith nothing keeps a thread of gloo's from aborting a rank at its exit.
    flags = ("--output=plain", "--step-seconds=0")
    reference = cluster.run(*torchrun, *flags, cwd=work, timeout=600, check=False)
    resumed, plain = (work / name / "final/model.safetensors" for name in ("checkpoints", "plain"))
    assert plain.exists(), reference.stderr
    assert resumed.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_no_step_is_lost_or_repeated(me, cluster, name):
    work = train_through_a_preemption(me, cluster, name)
    assert list(work.glob("checkpoints/final*"))
