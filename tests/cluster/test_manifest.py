"""The keys that both formats have, on the host."""

import json
import shutil
from datetime import datetime

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer, trainer_line
from tests.cluster.test_torchrun import EXAMPLE, ONE_THREAD


def shown(cluster, job):
    words = cluster.run("scontrol", "--oneliner", "show", "job", job.slurm_id).stdout.split()
    return dict(word.split("=", 1) for word in words if "=" in word)


def test_run_is_a_shell_command_on_each_node_of_the_size_asked(me, cluster):
    job = me.launch(
        run=f"export ONE=$((RANK + 1)) && {trainer_line('train')}",
        nodes=2,
        resources={"gpu": "h100:2", "cpu": 3, "memory": 1.5},
        priority=4,
    )
    marks = [mark["env"] for mark in job.await_training()]
    names = ("RANK", "WORLD_SIZE", "ONE", "CUDA_VISIBLE_DEVICES")
    assert [[env[name] for name in names] for env in marks] == [
        ["0", "2", "1", "0,1"],
        ["1", "2", "2", "0,1"],
    ]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in marks}) == 1
    asked = shown(cluster, job)
    assert (asked["NumCPUs"], asked["MinMemoryNode"], asked["Nice"]) == ("6", "1.50G", "200")
    assert asked["TresPerNode"].endswith("gpu:h100:2")
    [gpus] = json.loads(me.run("gpus", "--json").stdout)
    assert [gpus[key] for key in ("type", "mostPerNode", "total", "free")] == ["h100", 2, 6, 2]
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]


def test_torchrun_in_run_needs_no_wiring(me, home):
    shutil.copy(EXAMPLE / "train.py", home)
    keys = {"nodes": 2, "resources": {"gpu": "h100:2"}, "env": ONE_THREAD}
    job = me.launch(run="torchrun train.py --steps=2", **keys)
    assert story(job.await_end(300)) == ["succeeded", "none"]
    assert job.run("logs").stdout.count("starting, one of 4") == 4


def test_max_restarts_is_a_budget(me):
    status = me.launch(run=trainer_line("crash:3"), max_restarts=1).await_end()
    assert story(status) == ["escalated", "non-zero-exit resubmit", "non-zero-exit escalate"]
    assert len(set(slurm_ids(status))) == 2


def test_a_gpu_that_the_cluster_lacks_is_refused(me):
    answer = me.try_launch("--gpu", "a100:1", run="true")
    assert answer.returncode == 2
    assert 'no GPU of type "a100"; it has h100' in answer.stderr


def test_more_cpus_than_the_partition_has_are_refused(me):
    answer = me.try_launch(run="true", resources={"cpu": 64})
    assert (answer.returncode, me.queue()) == (2, [])
    assert "asks for 64 CPUs and partition batch has 12" in answer.stderr


def test_a_snapshot_leaves_out_a_manifest_with_secrets_and_is_pruned_whole(me, cluster):
    run = "ls; mkdir -p kept/in; touch kept/in/file; chmod -R a-w kept"
    manifest = {"kind": "job", "workdir": "source", "secrets": {"A": "hush"}, "run": run}
    (me.directory("source") / "job.yaml").write_text(json.dumps(manifest))
    job = me.job(cluster.run("sh", "-c", "dunscaith launch - --wait <source/job.yaml").stdout)
    assert job.run("logs").stdout == ""
    wait_for(lambda: me.run("prune", "--older-than", "0s", "--with-outputs").stdout)
    assert list(me.root.glob("trash/*")) == []


def test_a_priority_can_be_a_qos(me, cluster):
    me.configure(slurm={"priorityQos": {"6": "normal"}})
    script = me.try_launch("--dry-run", run="true", priority=6).stdout
    assert "#SBATCH --qos=normal\n" in script
    assert "--nice" not in script


def test_the_layers_reach_the_job_from_either_format(me, home):
    (home / "plain.env").write_text("A=dotenv\nB=dotenv\nC=dotenv\nD=dotenv\nRAW='$HOME ${A}'\n")
    (home / "secret.env").write_text("TOKEN=hush\n")
    env, line = dict.fromkeys("BCD", "file"), 'echo "$A $B $C $D $RAW $TOKEN"'
    flags = ("--set", "env.D=010", "--env", "C=flag", "--env", "D=flag", "--name", "laid")
    flags += ("--secrets-file", "secret.env")
    for job in (
        me.launch(*flags, run=line, env=env, env_file="plain.env"),
        me.submit(["sh", "-c", line], flags=flags, env=env, launch={"envFile": "plain.env"}),
    ):
        assert job.await_end()["name"] == "laid"
        assert job.run("logs").stdout == "dotenv file flag 010 $HOME ${A} hush\n"


@pytest.mark.parametrize("kind", ["job", "box"])
def test_init_writes_a_manifest_that_runs(me, kind):
    me.run("init", "-k", kind)
    status = json.loads(me.run("launch", f"{kind}.yaml", "--wait", "--json").stdout)
    assert status["state"] == ("succeeded" if kind == "job" else "running")


def test_no_edit_after_the_launch_reaches_any_attempt(me):
    source = me.directory("source")
    (source / ".gitignore").write_text("*.bin\n")
    (source / "weights.bin").touch()
    wait = f"until [ -e {me.journal}/edited ]; do sleep 0.1; done"
    (source / "run.sh").write_text(f'{wait}; cat word; ls; [ "$DISPATCH_ATTEMPT" = 2 ]')
    (source / "word").write_text("before\n")
    again, frozen = rule("non-zero-exit", "restart"), {"snapshot": True}
    jobs = [
        me.launch(run="sh run.sh", workdir="source", max_restarts=1),
        me.submit(["sh", "run.sh"], again, workDir="source", launch=frozen),
    ]
    (source / "word").write_text("after\n")
    (source / "run.sh").unlink()
    me.tell("edited")
    for job in jobs:
        assert job.await_end()["state"] == "succeeded"
        for attempt in (1, 2):
            assert job.run("logs", "--attempt", attempt).stdout == "before\nrun.sh\nword\n"


def test_a_large_snapshot_shows_progress_and_one_past_the_cap_copies_nothing(me):
    with (me.directory("source") / "large").open("wb") as file:
        file.truncate(64 << 20)
        assert "of 64 MiB" in me.try_launch(run="true", workdir="source", check=True).stderr
        file.truncate(2 << 30)
    answer = me.try_launch(run="true", workdir="source")
    assert answer.returncode == 2
    assert "would pass the cap of 1 GiB, at large" in answer.stderr
    assert len(list(me.root.glob("jobs/*"))) == 1


def test_a_ttl_counts_across_attempts_and_fires_no_rule(me):
    rules = rule("non-zero-exit", "restart"), rule("time-limit cancelled", "hold")
    job = me.submit(trainer("crash:1", "train"), *rules, launch={"ttl": "30s"})
    status = job.await_end()
    assert story(status) == ["cancelled", "non-zero-exit restart", "cancelled"]
    assert status["reason"] == "its ttl of 30s has passed"
    assert datetime.fromisoformat(status["updated"]) >= datetime.fromisoformat(status["expires"])
    me.await_empty_queue()
    assert job.marks(2, "saved")


def test_a_ttl_ends_a_job_that_never_starts(me, cluster):
    cluster.run("sbatch", "--nodes=3", "--exclusive", "--wrap=sleep 600", user="ops")
    job = me.launch("--ttl", "3s", run="true")
    assert job.run("wait", check=False).returncode == 1
    assert job.status()["reason"] == "its ttl of 3s has passed"
    me.await_empty_queue()


def test_without_queue_a_job_starts_now_or_fails(me, cluster):
    assert me.launch(run="true", queue=False).await_end()["state"] == "succeeded"
    cluster.run("sbatch", "--nodes=3", "--exclusive", "--wrap=sleep 600", user="ops")
    answer = me.try_launch("--name", "hasty", run="true", queue=False, max_restarts=3)
    assert answer.returncode == 1
    assert "no-capacity: it cannot start now" in answer.stderr
    assert story(json.loads(me.run("status", "hasty", "--json").stdout)) == [
        "failed",
        "no-capacity",
    ]
    me.await_empty_queue()


def test_debug_keeps_the_nodes_of_a_crash_for_a_visit(me):
    job = me.launch("--debug", run="exit 4", max_restarts=2)
    status = job.await_end()
    assert story(status) == ["failed", "non-zero-exit"]
    assert "its nodes are kept until" in status["next"]
    me.run("reconcile")
    assert job.run("exec", "--", "printenv", "DISPATCH_ATTEMPT").stdout == "1\n"
    job.run("down")
    me.await_empty_queue()


def test_debug_gives_the_nodes_up_after_its_time(me):
    job = me.submit([PYTHON, "-c", "1 / 0"], launch={"debug": "3s"})
    assert job.await_end()["state"] == "failed"
    me.await_empty_queue()
    wait_for(lambda: job.run("exec", "--", "true", check=False).returncode)
    assert story(job.status()) == ["failed", "non-zero-exit"]
