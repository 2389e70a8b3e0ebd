"""Trainer, TRL, LightningCLI and accelerate, each preempted on two nodes.

All but the last are unedited, and run in an environment that has nothing of ours.
"""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster.handle import PATH, wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_causes import preempt
from tests.hooks.unedited import NO_TELEMETRY, THEIRS

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 200
PATIENT = "PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=120"
SHELL = {"PATH": f"{THEIRS}:{PATH}", **NO_TELEMETRY}

pytestmark = [pytest.mark.native, pytest.mark.site(conf=[PATIENT])]


def steps(log):
    """Trainer logs the epoch, which has 16 steps."""
    epochs = re.findall(r"^\{'loss'.*'epoch': '?([\d.]+)", log, re.MULTILINE)
    numbers = re.findall(r"^step (\d+) loss", log, re.MULTILINE)
    return [round(float(epoch) * 16) for epoch in epochs] + list(map(int, numbers))


def preempt_in_training(job, cluster, logs, total=STEPS):
    """Check that the job takes each step once, and that `status` says so."""

    def log(attempt):
        paths = job.record.paths.attempt(attempt).logs.glob(logs)
        return "".join(path.read_text() for path in paths)

    wait_for(lambda: len(steps(log(1))) >= 3 or job.state.finished, "three steps", 600)
    preempt(cluster)
    status = job.await_end(900)
    assert story(status) == ["succeeded", "preempted resubmit", "none"]
    assert steps(log(1)) + steps(log(2)) == list(range(1, total + 1))
    shown = [
        (each["firstStep"], each["lastStep"], each["stepsLost"]) for each in status["attempts"]
    ]
    assert shown == [(1, steps(log(1))[-1], 0), (steps(log(2))[0], total, 0)]
    assert (status["step"], status["hooks"]) == (total, [])
    return status


def run_example(me, cluster, name):
    work = me.directory(name)
    shutil.copy(EXAMPLES / name / "train.py", work)
    shutil.copy(Path(__file__).with_name("late.py"), work)
    keys = yaml.safe_load((EXAMPLES / name / "job.yaml").read_text())
    keys["command"].insert(1, "late.py")
    keys["extensions"] = [{"namespace": "slurm", "partition": "spot"}]
    (work / "job.yaml").write_text(yaml.safe_dump(keys).replace("true:", "on:"))
    job = me.job(me.run("submit", "job.yaml", cwd=work, env=SHELL).stdout)
    status = preempt_in_training(job, cluster, "*.rank-0.log")
    assert (work / "held-back").exists()
    return work, status


def test_trainer_ends_with_the_weights_of_an_uninterrupted_run(me, cluster):
    work, status = run_example(me, cluster, "trainer")
    assert status["totalSteps"] == STEPS
    torchrun = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "train.py")
    # Outside dunscaith nothing keeps a thread of gloo's from aborting a rank at its exit.
    flags = ("--output=plain", "--step-seconds=0")
    reference = cluster.run(*torchrun, *flags, cwd=work, timeout=600, check=False)
    resumed, plain = (work / name / "final/model.safetensors" for name in ("checkpoints", "plain"))
    assert plain.exists(), reference.stderr
    assert resumed.read_bytes() == plain.read_bytes()


def test_lightnings_cli_is_one_run(me, cluster):
    work, _ = run_example(me, cluster, "lightning")
    assert len(list(work.glob("lightning_logs/*"))) == 1


def test_a_loop_with_the_callbacks(me, cluster):
    work, _ = run_example(me, cluster, "accelerate")
    assert list(work.glob("checkpoints/final*"))


def test_trl_sft_with_lora_is_the_command(me, cluster, home):
    cluster.run(THEIRS / "python", shutil.copy(Path(__file__).with_name("tiny_model.py"), home))
    options = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out"}
    options |= {"max_steps": 1000, "logging_steps": 1, "per_device_train_batch_size": 4}
    options |= {"use_peft": True, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    options |= {"report_to": "tensorboard", "gradient_checkpointing": False}
    command = ["trl", "sft", *(each for k, v in options.items() for each in (f"--{k}", str(v)))]
    keys = {"nodes": 2, "slurm": {"partition": "spot"}, "env": {"OMP_NUM_THREADS": "1"}}
    job = me.submit(command, rule("preempted", "resubmit"), shell=SHELL, **keys)
    preempt_in_training(job, cluster, "*.task-0.log", 1000)
    assert (home / "out/adapter_model.safetensors").exists()
    assert len(list(home.glob("out/runs/*"))) == 1
