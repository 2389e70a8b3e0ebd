"""Under the rules of real sites, with no settings, a job runs and recovers."""

import json

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer
from tests.cluster.test_causes import preempt

CAUSES = ["non-zero-exit", "preempted", "time-limit", "node-lost"]
# What each profile demands of a job, in a job file and as sbatch's options, and what submit says.
PROFILES = {
    "gpu-required": ({"gpusPerNode": 1}, ["--gres=gpu:1"], "requires at least gres/gpu=1"),
    "one-job": ({}, [], "no more jobs at a time (AssocMaxSubmitJobLimit)"),
    "no-sbatch": ({}, [], ""),
    "whole-nodes": ({}, [], "followUpPartition"),
    "constraint": ({"slurm": {"constraint": "gpu"}}, ["--constraint=gpu"], "one node like"),
    "routing": ({}, [], ""),
    "prolog": ({}, [], ""),
    "purge": ({}, [], ""),
}


def at(*profiles):
    sites = [{"profile": each} for each in profiles]
    return pytest.mark.parametrize("cluster", sites, indirect=True, ids=profiles)


def causes(status):
    return [status["state"], *(each["cause"] for each in status["attempts"])]


def end_the_time_of(job):
    """A requeued job would keep so short a limit, so it gets its own back."""
    cluster, attempt, slurm_id = job.me.cluster, job.state.attempt.number, job.slurm_id
    cluster.admin("scontrol", "update", f"JobId={slurm_id}", "EndTime=now+1")
    wait_for(lambda: job.state.attempt.number > attempt, "the time limit", 90)
    wait_for(lambda: job.state.attempt.handle and not job.state.attempt.awaits_requeue)
    cluster.admin("scontrol", "update", f"JobId={job.slurm_id}", "TimeLimit=120")


def purge(me):
    me.cluster.run("/etc/slurm/purge", me.root)


def use_and_age_the_root(me):
    me.submit(trainer("done"), flags=["--wait", "--key", "old"])
    me.await_empty_queue()
    me.cluster.run("find", me.root, "-exec", "touch", "-d", "20 days ago", "{}", "+")
    for mark in me.journal.iterdir():
        mark.unlink()


@at(*PROFILES)
def test_a_job_recovers_from_each_fault(me, cluster):
    keys, demanded, warning = PROFILES[profile := cluster.site.profile]
    if profile == "purge":
        use_and_age_the_root(me)
    acts = trainer("trip", "train", "train", "train", "done")
    me.write(acts, [rule(" ".join(CAUSES), "resubmit", 4)], nodes=2, timeLimit="2h", **keys)
    answer = me.run("submit", "job.json")
    assert warning in answer.stderr if warning else answer.stderr == ""
    job = me.job(answer.stdout)
    if profile == "purge":
        purge(me)
        assert not (me.root / "format").exists()
    job.await_training(1)
    me.tell("trip")
    job.await_training(2)
    preempt(cluster, *demanded)
    job.await_training(3)
    end_the_time_of(job)
    job.await_training(4, 150)
    cluster.kill(job.state.attempt.claim.supervisor_node)
    assert causes(job.await_end(240)) == ["succeeded", *CAUSES, "none"]
    assert job.state.spent[0] == 4
    wait_for(lambda: not set(me.queue("%T")) - {"COMPLETING"}, "an empty queue")


@at("gpu-required", "one-job", "no-sbatch", "constraint")
def test_a_job_whose_only_node_is_lost_has_nobody_but_slurm_to_recover_it(me, cluster):
    keys = PROFILES[cluster.site.profile][0]
    job = me.submit(trainer("train", "done"), rule("node-lost", "resubmit"), timeLimit="2h", **keys)
    job.await_training()
    cluster.kill(job.state.attempt.claim.supervisor_node)
    assert causes(job.await_end(180)) == ["succeeded", "node-lost", "none"]


@at("gpu-required")
def test_a_job_below_the_minimum_is_refused_with_the_rule(me):
    me.write(trainer("done"), [rule("node-lost", "resubmit")])
    answer = me.run("submit", "job.json", check=False)
    assert (answer.returncode, answer.stdout) == (2, "")
    assert "QOS normal requires at least gres/gpu=1" in answer.stderr
    assert me.queue() == []


@at("gpu-required")
def test_the_size_of_a_follow_up_is_learnt_once_and_dated(me, home):
    shell = me.wrap("sbatch", 'echo "$*" >>"$home/calls"; [[ $SLURM_JOB_ID ]] || exec $real "$@"')
    me.cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    terms = (trainer("done"), rule("node-lost", "resubmit"))
    me.submit(*terms, gpusPerNode=2, shell=shell)
    (home / "calls").unlink()
    me.submit(*terms, gpusPerNode=2, shell=shell)
    [follow_up] = [
        each for each in (home / "calls").read_text().splitlines() if "follow-up" in each
    ]
    assert "--gres=gpu:1" in follow_up.split()
    findings = map(json.loads, (me.root / "sites/test.jsonl").read_text().splitlines())
    [finding] = [each for each in findings if each["topic"] == "follow-up"]
    assert (finding["size"], len(finding["at"]) > 10) == (1, True)


@at("one-job")
def test_a_rule_that_only_a_second_job_could_keep_is_refused(me):
    me.write(trainer("done"), [rule("node-lost", "resubmit"), rule("unknown", "resubmit")])
    said = me.run("submit", "job.json", check=False).stderr
    [refusal] = [line for line in said.splitlines() if "unverified" in line]
    for words in ("rule 1", "AssocMaxSubmitJobLimit", "dunscaith cron install"):
        assert words in refusal


@at("one-job")
def test_a_held_attempt_takes_the_place_of_the_job_that_ended(me):
    job = me.submit(trainer("crash:1", "done"), rule("non-zero-exit", "hold"))
    wait_for(lambda: me.queue("%r") == ["JobHeldUser"], "the held job alone")
    me.cluster.run("scontrol", "release", job.slurm_id)
    assert story(job.await_end()) == ["succeeded", "non-zero-exit hold", "none"]


@at("one-job", "no-sbatch")
def test_with_a_watcher_the_nodes_are_freed_at_once_and_a_pass_goes_on(me):
    me.watch()
    job = me.submit(trainer("crash:1", "done"), rule("non-zero-exit", "resubmit"))
    wait_for(lambda: job.state.attempt.number == 2)
    me.await_empty_queue()
    assert "no job can be submitted from a compute node" in job.status()["reason"]
    me.run("reconcile")
    assert story(job.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]


@pytest.mark.native
@at("no-sbatch")
def test_the_same_job_can_be_given_more_memory(me):
    keys = {"slurm": {"memory": "200M"}, "resilience": {"growMemory": {"factor": 4, "max": "1G"}}}
    status = me.submit(trainer("eat"), rule("out-of-memory", "resubmit"), **keys).await_end()
    assert story(status) == ["succeeded", "out-of-memory requeue", "none"]
    assert "sbatch cannot be run" in status["attempts"][0]["note"]


@at("routing")
def test_a_job_is_held_against_the_partition_that_it_would_get(me):
    me.write(trainer("done"), timeLimit="2h", slurm={"partition": "batch"})
    assert "the 30m that partition batch allows" in me.run("submit", "job.json", check=False).stderr
    me.submit(trainer("train"), timeLimit="2h").await_training()
    assert me.queue("%P") == ["grace"]


@at("prolog")
def test_the_job_file_outranks_the_node_and_the_node_the_submitter(me):
    shell = {"LOCAL_SCRATCH": "/login", "SITE_PATH": "/mine", "LOGIN_ONLY": "1", "OWN": "kept"}
    job = me.submit(trainer("train"), shell=shell)
    [place] = job.await_training()
    assert [place["env"].get(name) for name in shell] == ["/node", "/site:/mine", None, "kept"]
    visited = job.run("exec", "--", "sh", "-c", "echo $LOCAL_SCRATCH $OWN")
    assert visited.stdout == "/node kept\n"
    command = ["sh", "-c", "echo $LOCAL_SCRATCH"]
    job = me.submit(command, env={"LOCAL_SCRATCH": "/file"}, shell=shell, flags=["--wait"])
    assert job.run("logs").stdout == "/file\n"


@at("purge")
def test_a_live_job_needs_no_file_that_is_older_than_itself(me, home):
    use_and_age_the_root(me)
    (source := me.directory("source") / "run.sh").write_text('[ "$DISPATCH_ATTEMPT" = 2 ]\n')
    me.cluster.admin("touch", "-d", "1 year ago", source)
    me.cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    keys = {"workDir": "source", "launch": {"snapshot": True}, "flags": ["--key", "old", "--again"]}
    job = me.submit(["sh", "run.sh"], rule("non-zero-exit", "resubmit"), **keys)
    purge(me)
    assert not (me.root / "format").exists()
    assert [row["id"] for row in json.loads(me.run("list", "--json").stdout)] == [job.id]
    me.cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert story(job.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert me.job(me.run("submit", "job.json", "--key", "old").stdout).id == job.id
