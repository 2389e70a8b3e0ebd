"""Passes that race and die, and records that are damaged."""

import json

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer

# Starts pass after pass in a process that has done its imports, so that a kill lands in the work.
PASSES = """
import os, random, signal, sys, time
import dunscaith.cli.reconcile, dunscaith_slurm
from dunscaith.cli.main import main
random.seed(sys.argv[1])
sys.argv[1:] = ["reconcile", "--cron"]
longest = 0.5
while not os.path.exists("journal/enough"):
    if not (pid := os.fork()):
        main()
    time.sleep(random.uniform(0, longest))
    os.kill(pid, signal.SIGKILL)
    killed = os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    longest *= 1.05 if killed else 0.8
    print("killed" if killed else "whole", flush=True)
"""


def test_passes_that_race_and_are_killed_run_nothing_twice(me, cluster, home):
    me.configure("submitFromCompute: false")  # so that every submission is a pass's
    me.watch()
    jobs = [me.submit(trainer("crash:1"), rule("non-zero-exit", "resubmit", 3)) for _ in range(4)]
    racers = [cluster.start("python", "-c", PASSES, seed) for seed in range(3)]
    wait_for(lambda: all(job.state.finished for job in jobs), "the jobs to finish", 300)
    me.tell("enough")
    assert all("killed" in racer.communicate()[0] for racer in racers)
    for job in jobs:
        runs = [path.name.split(".")[2] for path in me.journal.glob(f"once.{job.id}.*")]
        assert sorted(runs) == [str(a.number) for a in job.state.attempts if a.claim]
        assert job.state.state == "escalated"
        assert job.state.spent[0] <= 3
        assert len(runs) == 4 or "three tries" in job.state.note
    me.run("reconcile")
    me.await_empty_queue()


def test_a_supervisor_that_is_killed_leaves_no_task_beside_the_next_attempt(me, cluster):
    rules = rule("node-lost unknown", "resubmit")
    job = me.submit(trainer("deaf", "done"), rules, nodes=2)
    job.await_training()
    claim = job.state.attempt.claim
    cluster.run("kill", "-KILL", claim.by.pid, host=claim.supervisor_node)
    assert story(job.await_end()) == ["succeeded", "unknown resubmit", "none"]


def test_a_damaged_record_or_a_strange_state_stops_no_other_job(me, cluster, home):
    strange = """$real "$@" | sed "/^$(cat $home/strange 2>/dev/null)|/s/PENDING/LEVITATING/" """
    shell = me.wrap("squeue", strange)
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    damaged, levitating, sound = (me.submit(trainer("done"), shell=shell) for _ in range(3))
    (home / "strange").write_text(levitating.slurm_id)
    damaged.record.paths.event(2).write_text('{"kind": "int')
    cluster.run("scancel", sound.slurm_id)
    wait_for(lambda: me.run("reconcile", check=False) and sound.state.finished)
    answer = me.run("reconcile", check=False)
    assert answer.returncode == 1
    assert f"{damaged.id}: {damaged.record.paths.event(2)} is damaged" in answer.stderr
    assert 'as "LEVITATING"' in answer.stderr
    assert len(me.queue()) == 2
    listed = json.loads(me.run("list", "--json", check=False).stdout)
    assert [job["state"] for job in listed] == ["damaged", "pending", "cancelled"]


def test_a_full_disk_means_no_submission_and_the_next_pass_carries_on(me, cluster):
    me.watch()
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit(trainer("done"), rule("cancelled", "resubmit"))
    cluster.run("scancel", job.slurm_id)
    version, full = job.state.version, ("prlimit", "--fsize=0", "dunscaith", "reconcile")
    assert wait_for(lambda: cluster.run(*full, check=False).returncode)
    assert (job.state.version, me.queue()) == (version, [])
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    job.run("wait")
    assert story(job.status()) == ["succeeded", "cancelled resubmit", "none"]
