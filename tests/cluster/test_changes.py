"""update, and resubmit with changes."""

import json

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer

RESTART = rule("non-zero-exit", "restart")


def ran_with(status, key):
    return [attempt["ranWith"][key] for attempt in status["attempts"]]


def test_a_restart_has_the_new_command_variables_and_rules(me):
    job = me.submit(trainer("trip"), env={"A": "old", "B": "kept"})
    job.await_training()
    rules = ("on.0=non-zero-exit", "action=restart", "budget=1")
    flags = [f"--set=recovery.rules.0.{each}" for each in rules]
    job.run("update", *flags, "--set=command.-=done", "--env=A=new", "--secret=TOKEN=hush")
    assert "env A" in job.status()["changes"][0]
    me.tell("trip")

    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert [each[2:] for each in ran_with(status, "command")] == [["trip"], ["trip", "done"]]
    first, second = (job.marks(attempt, "started")[0]["env"] for attempt in (1, 2))
    assert [first["A"], "TOKEN" in first] == ["old", False]
    assert [second[name] for name in ("A", "B", "TOKEN")] == ["new", "kept", "hush"]
    files = (path for path in me.root.rglob("*") if path.is_file())
    kept = [path for path in files if b"hush" in path.read_bytes()]
    wait_for(lambda: not any(path.exists() for path in kept), "the secret to be removed")


def test_new_resources_widen_a_restart(me):
    job = me.submit(trainer("trip", "done"), RESTART)
    job.await_training()
    job.run("update", "--set=nodes=2", "--set=procsPerNode=2", "--set=timeLimit=7m")
    me.tell("trip")

    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert "new resources" in status["attempts"][0]["note"]
    assert (ran_with(status, "nodes"), len(job.marks(2, "started"))) == ([1, 2], 4)
    assert "--time=7" in job.record.paths.attempt(2).script.read_text()
    assert "attempt 1 rank 0 starts" in job.run("logs", "--attempt=1").stdout


def test_now_has_the_workers_save_and_spends_no_budget(me):
    job = me.submit(trainer("train", "deaf", "done"), RESTART, nodes=2, resilience={"grace": "2s"})
    job.await_training()
    job.run("update", "--now", "--env=A=1")
    assert job.await_training(2)[1]["env"]["A"] == "1"
    assert len(job.marks(1, "saved")) == 2
    job.run("update", "--now", "--set=nodes=1")

    status = job.await_end()
    assert story(status) == ["succeeded", "requeued restart", "requeued resubmit", "none"]
    assert (status["budgets"][0]["left"], ran_with(status, "nodes")) == (2, [2, 2, 1])


def test_a_queued_job_keeps_its_place_unless_its_resources_change(me, cluster):
    cluster.admin("scontrol", "update", "PartitionName=grace", "State=DOWN")
    job = me.submit(["torchrun", "a.py"], slurm={"partition": "grace", "memory": "all"})
    queued = job.slurm_id
    job.run("update", "--set=command.1=b.py")
    assert me.queue() == [queued]

    version = job.state.version
    for message, flags in {
        "/nodes is 0": ["--set=nodes=0"],
        "nodes": ["--set=nodes=9"],
        "would refuse": ["--set=extensions.slurm.memory=100G"],
        "only these can be changed": ["--set=workDir=/"],
        "another cluster": ["--set=extensions.slurm.cluster=other"],
        "nothing to change": [],
        "rule 0 is unenforced": [
            f"--set=recovery.rules.0.{each}"
            for each in ("on.0=preempted", "action=restart", "budget=1")
        ],
    }.items():
        answer = job.run("update", *flags, check=False)
        assert (answer.returncode, message in answer.stderr) == (2, True), answer.stderr
    assert job.state.version == version

    job.run("update", "--set=nodes=2", "--set=extensions.slurm.memory=1G")
    assert me.queue("%i,%D,%m") == [f"{job.slurm_id},2,1G"]
    assert job.slurm_id != queued
    [command] = ran_with(job.status(), "command")
    assert command == ["torchrun", "--nnodes=2", "--nproc-per-node=1", "b.py"]


def test_gpus_are_changed_from_what_was_written(me, cluster):
    cluster.admin("scontrol", "update", "PartitionName=grace", "State=DOWN")
    slurm = {"partition": "grace", "sbatchArgs": ["--gres=gpu:1"]}
    job = me.submit(["true"], slurm=slurm, env={"A": "1"})
    job.run("update", "--set=extensions.slurm.sbatchArgs.0=--gres=gpu:2")
    assert ran_with(job.status(), "gpusPerNode") == [2]
    job.run("update", "--set=extensions.slurm.sbatchArgs=", "--set=gpusPerNode=1")
    assert [each.endswith("gpu:1") for each in me.queue("%b")] == [True]
    job.run("update", "--set=env=null")
    assert ran_with(job.status(), "env") == [[]]


def test_again_with_more_memory_and_a_notifier(me):
    job = me.submit(["false"], slurm={"memory": "200M"})
    assert job.await_end()["state"] == "failed"
    assert "resubmit" in job.run("update", "--now", check=False).stderr
    notify = ("on.0=failed", "on.1=succeeded", "command.0=tee", "command.1=-a", "command.2=told")
    flags = [f"--set=extensions.resilience.notify.{each}" for each in notify]
    job.run("resubmit", "--set=extensions.slurm.memory=1G", "--set=command.0=true", *flags)

    status = job.await_end()
    assert (status["state"], ran_with(status, "memory")) == ("succeeded", ["200M", "1G"])
    assert "--mem=1G" in job.record.paths.attempt(2).script.read_text()
    me.await_empty_queue()
    told = (me.home / "told").read_text().splitlines()
    assert [json.loads(line)["state"] for line in told] == ["succeeded"]
