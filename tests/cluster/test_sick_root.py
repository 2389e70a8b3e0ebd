"""A record root that is read-only, full or absent costs neither a result nor its cause."""

import json
import time

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.outages import Share, give_time_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer, trainer_line
from tests.cluster.test_causes import preempt
from tests.cluster.test_serve import Service

pytestmark = pytest.mark.native

# How long an outage goes on after the moment that it was meant to spoil, in seconds.
AFTERMATH = 6
FORGETFUL = ["MinJobAge=2"]


@pytest.fixture
def share(me):
    return Share(me)


def quiet(*acts):
    """The trainer with no log, since printing to a full disk would crash it."""
    return ["sh", "-c", f"exec {trainer_line(*acts)} >/dev/null 2>&1"]


def runs(job):
    """The attempts in which the command really ran."""
    return sorted(int(path.name.split(".")[2]) for path in job.me.journal.glob(f"once.{job.id}.*"))


def await_follow_up(job):
    """Returns its id in Slurm."""
    queued = lambda: [each.handle.id for each in job.state.follow_ups if each.handle]  # noqa: E731
    return wait_for(queued, "a follow-up job")[-1]


def await_end_of_tasks(job):
    search = {"host": job.state.attempt.claim.supervisor_node, "check": False}
    wait_for(lambda: job.me.cluster.run("pgrep", "-x", "srun", **search).returncode, "srun to exit")


def known_to_slurm(me, field):
    """By job id, with the jobs that have ended and are not yet forgotten."""
    argv = ("squeue", "--me", "--noheader", "--states=all", f"--format=%A {field}")
    return dict(line.split(" ", 1) for line in me.cluster.run(*argv).stdout.splitlines())


def run_out_of_time(me, ids, noted):
    """End these Slurm jobs at their limit, once those in `noted` have a note in their names."""
    give_time_for(lambda: all("[" in known_to_slurm(me, "%j").get(each, "") for each in noted))
    for each in ids:
        me.cluster.admin("scontrol", "update", f"JobId={each}", "EndTime=now+1")
    wait_for(lambda: not set(ids) & set(me.queue("%A")), "the time limit", 90)


@pytest.mark.parametrize(
    ("act", "word", "expected"),
    [
        ("train", "finish", ["succeeded", "none"]),
        ("trip", "trip", ["succeeded", "non-zero-exit restart", "none"]),
    ],
    ids=["success", "crash"],
)
def test_a_command_ends_while_the_root_is_read_only(me, share, act, word, expected):
    job = me.submit(trainer(act, "done"), rule("non-zero-exit", "restart"))
    job.await_training()
    with share.read_only():
        me.tell(word)
        await_end_of_tasks(job)
        time.sleep(AFTERMATH)
    job.reconcile_until(lambda state: state.finished)
    status = job.status()
    assert story(status) == expected
    assert len(set(slurm_ids(status))) == 1


@pytest.mark.parametrize(
    "cluster",
    [{"conf": FORGETFUL}, {"conf": FORGETFUL, "accounting": False}],
    ids=["in-the-accounts", "in-the-follow-up"],
    indirect=True,
)
def test_outcomes_outlive_jobs_that_slurm_forgets_while_the_disk_is_full(me, cluster, share):
    watched = cluster.site.accounting
    if watched:
        me.watch()  # so that there is no follow-up job, and only the accounts can tell
    rules = rule("non-zero-exit", "resubmit"), rule("time-limit unknown", "resubmit")
    good, bad = jobs = [me.submit(quiet(act, "done"), *rules) for act in ("train", "trip")]
    wait_for(lambda: all(map(runs, jobs)), "both jobs to train", 90)
    ids = [job.slurm_id for job in jobs]
    follow_ups = [] if watched else [await_follow_up(job) for job in jobs]
    with share.full():
        me.tell("finish")
        me.tell("trip")
        run_out_of_time(me, ids, noted=ids + follow_ups)
        wait_for(lambda: not set(ids) & set(known_to_slurm(me, "%T")), "Slurm to forget", 120)
        listed = json.loads(me.run("list", "--json", check=False).stdout)
        meanwhile = good.status(), bad.status()
    if watched:
        good.reconcile_until(lambda state: state.finished and bad.state.finished)

    assert story(good.await_end()) == ["succeeded", "none"]
    status = bad.await_end()
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert status["attempts"][0]["exitCode"] == 3
    assert (runs(good), runs(bad)) == ([1], [1, 2])
    assert [each["attempts"][0]["cause"] for each in meanwhile] == ["none", "non-zero-exit"]
    assert {row["id"]: row["state"] for row in listed}[good.id] == "succeeded"


def test_a_job_with_roles_succeeds_though_the_disk_is_full_past_its_limit(me, share):
    roles = [{"name": "trainer"}, {"name": "rollout"}]
    job = me.launch(run=quiet("train")[-1], roles=roles)
    job.await_training()
    with share.full():
        me.tell("finish")
        run_out_of_time(me, [job.slurm_id], noted=[job.slurm_id])
    job.reconcile_until(lambda state: state.finished)
    assert story(job.status()) == ["succeeded", "none"]


def test_the_follow_up_job_waits_for_a_root_that_is_absent_across_a_preemption(me, cluster, share):
    job = me.submit(trainer("train", "done"), rule("preempted", "resubmit"))
    job.await_training()
    follow_up = await_follow_up(job)
    with share.absent():
        preempt(cluster)
        wait_for(lambda: known_to_slurm(me, "%T")[follow_up] != "PENDING", "the follow-up", 90)
        time.sleep(AFTERMATH)
    assert story(job.await_end(90)) == ["succeeded", "preempted resubmit", "none"]


@pytest.mark.parametrize("outage", [Share.full, Share.read_only])
def test_a_cancel_that_cannot_be_recorded_stops_the_job_for_good(me, share, outage):
    job = me.submit(quiet("train"), rule("cancelled unknown", "resubmit"))
    job.await_training()
    await_follow_up(job)
    first = job.slurm_id
    with outage(share):
        job.run("cancel")
        wait_for(lambda: first not in me.queue(), "the job to leave the queue")
        assert job.marks(1, "signals")
        assert job.status()["state"] == "cancelled"
    job.reconcile_until(lambda state: state.finished)
    assert story(job.status()) == ["cancelled", "cancelled"]
    me.await_empty_queue()
    assert runs(job) == [1]


def test_down_stops_a_services_replicas_on_a_read_only_root_and_says_what_is_left(me, share):
    service = Service(me)
    service.await_urls(1)
    replica = service.replica()
    with share.read_only():
        answer = service.run("down", check=False)
        assert answer.returncode == 1
        assert "take it down again" in answer.stderr
        wait_for(lambda: replica.slurm_id not in me.queue(), "the replica to leave the queue")
    replica.reconcile_until(lambda state: state.finished)
    assert story(replica.status()) == ["cancelled", "cancelled"]
    service.run("down")
    me.await_empty_queue()


@pytest.mark.parametrize("outage", [Share.absent, Share.read_only])
def test_wait_sees_a_job_out_through_an_outage(me, cluster, share, outage):
    shell = me.wrap("squeue", '[[ $(hostname) != login ]] || touch $home/asked; exec $real "$@"')
    job = me.submit(trainer("train"), shell=shell)
    job.await_training()
    (asked := me.home / "asked").unlink(missing_ok=True)
    waiter = cluster.start("dunscaith", "wait", job.id)
    wait_for(asked.exists, "the first pass of the wait")
    with outage(share):
        me.tell("finish")
        await_end_of_tasks(job)
        time.sleep(AFTERMATH)
    _, said = waiter.communicate(timeout=90)
    assert waiter.returncode == 0, said
    assert story(job.await_end()) == ["succeeded", "none"]
