"""The first node is lost, and another takes over as supervisor."""

import time

import pytest

from dunscaith.records.events import Claimed
from tests.cluster.handle import wait_for
from tests.cluster.outages import give_time_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer

# Slurm's own time-out is far off, so that it does not notice the node.
slow_slurm = pytest.mark.site(conf=["SlurmdTimeout=300"])
SPARE = {"spareNodes": 1, "nodeTimeout": "6s"}
# Seconds for which Slurm does not miss the batch script of a job that has started a step.
YOUNG = 22
RESTARTS = rule("node-lost non-zero-exit", "restart", 3)


def lose_supervisor(job, fault, attempt=1):
    job.await_training(attempt)
    node = job.state.attempt.claim.supervisor_node
    getattr(job.me.cluster, fault)(node)
    return node


def await_taken_out(job, nodes_left):
    squeue = ("squeue", "-hj", job.slurm_id, "-o%D")
    wait_for(lambda: job.me.cluster.run(*squeue).stdout == f"{nodes_left}\n", "Slurm to notice")


def await_deposed(job):
    log = job.record.paths.attempt(1).batch_log
    wait_for(lambda: "another node has taken over" in log.read_text(), "it to find out")


def supervisors(job):
    job.record.refresh()
    return [each.supervisor_node for each in job.record.events if isinstance(each, Claimed)]


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_the_job_goes_on_in_its_allocation_and_frees_it(me, cluster, fault):
    launch = {"prepareNode": ["echo $(hostname) >>journal/prepared"]}
    launch |= {"cleanUpNode": ["touch journal/clean.$(hostname)"]}
    keys = {"nodes": 2, "gpusPerNode": 1, "resilience": SPARE, "launch": launch}
    job = me.submit(trainer("deaf", "trip", "train"), RESTARTS, **keys)
    first = lose_supervisor(job, fault)
    places = job.await_training(2)
    assert [each["env"]["CUDA_VISIBLE_DEVICES"] for each in places] == ["0", "0"]
    await_taken_out(job, 2)
    me.tell("trip")
    job.await_training(3)
    assert job.status()["state"] == "running"
    survivors = [me.journal / f"clean.{each['node']}" for each in places]
    assert not any(each.exists() for each in survivors)
    me.tell("finish")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "non-zero-exit restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert supervisors(job)[0] == first != supervisors(job)[1] == supervisors(job)[2]
    assert sorted((me.journal / "prepared").read_text().split()) == ["n1", "n2", "n3"]
    me.await_empty_queue()
    assert all(each.exists() for each in survivors)


def test_slurm_may_take_the_first_node_out_before_the_lease_ends(me):
    resilience = SPARE | {"nodeTimeout": "30s"}
    job = me.submit(trainer("deaf", "done"), RESTARTS, nodes=2, resilience=resilience)
    lose_supervisor(job, "kill")
    await_taken_out(job, 2)
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1


@slow_slurm
def test_a_supervisor_that_comes_back_does_not_act(me, cluster):
    job = me.submit(trainer("deaf", "trip", "done"), RESTARTS, nodes=2, resilience=SPARE)
    first = lose_supervisor(job, "cut")
    job.await_training(2)
    cluster.heal(first)
    await_deposed(job)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "non-zero-exit restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert first not in supervisors(job)[1:]
    me.await_empty_queue()


def test_a_first_node_that_comes_back_once_it_is_down_is_counted_once(me, cluster):
    """Slurm 22.05 ends the job for it at once, and 24.11 has been seen not to."""
    rules = rule("node-lost", "restart", 1)
    job = me.submit(trainer("deaf", "train", "done"), rules, nodes=2, resilience=SPARE)
    first = lose_supervisor(job, "cut")
    job.await_training(2)
    await_taken_out(job, 2)
    cluster.heal(first)
    give_time_for(lambda: job.state.attempt.number > 2, 15)
    me.tell("finish")
    taken_over = ["succeeded", "node-lost restart"]
    assert story(job.await_end()) in (
        [*taken_over, "node-lost resubmit", "none"],
        [*taken_over, "none"],
    )


@slow_slurm
def test_a_supervisor_that_hung_does_not_act_when_it_wakes(me, cluster):
    job = me.submit(trainer("deaf", "trip", "done"), RESTARTS, nodes=2, resilience=SPARE)
    job.await_training()
    claim = job.state.attempt.claim
    cluster.run("kill", "-STOP", claim.by.pid, host=claim.supervisor_node)
    job.await_training(2)
    cluster.run("kill", "-CONT", claim.by.pid, host=claim.supervisor_node)
    await_deposed(job)
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "non-zero-exit restart", "none"]
    assert claim.supervisor_node not in supervisors(job)[1:]
    me.await_empty_queue()


@slow_slurm
def test_a_successor_that_dies_with_all_that_could_miss_it_is_seen_by_its_step(me, cluster):
    job = me.submit(trainer("deaf", "deaf", "done"), RESTARTS, resilience=SPARE)
    job.await_training()
    first = job.state.attempt.claim
    node = first.supervisor_node
    cluster.run("kill", "-STOP", first.by.pid, host=node)
    job.await_training(2)
    cluster.run("kill", "-CONT", first.by.pid, host=node)
    await_deposed(job)
    me.run("reconcile")
    assert job.state.attempt.missing_since is None
    # The sentinel stays asleep, since the first node is well.
    ours = r"dunscaith\.runtime take-over|node\.zip|trainer\.py"
    for number in ("-STOP", "-KILL"):
        cluster.run("pkill", number, "-f", ours, host=job.state.attempt.claim.supervisor_node)
    job.reconcile_until(lambda state: state.finished, 180)
    assert story(job.status()) == ["succeeded", "node-lost restart", "node-lost resubmit", "none"]
    me.await_empty_queue()


def test_the_successor_is_replaced_in_its_turn(me, cluster):
    resilience = SPARE | {"spareNodes": 2}
    job = me.submit(trainer("deaf", "deaf", "done"), RESTARTS, resilience=resilience)
    lose_supervisor(job, "kill")
    lose_supervisor(job, "kill", attempt=2)
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert len(set(supervisors(job))) == 3
    me.await_empty_queue()


@slow_slurm
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_quick_reboot_widens_to_resubmit_and_is_counted_once(me, cluster, when):
    resilience = SPARE | ({"nodeTimeout": "40s"} if when == "before" else {})
    acts = ["deaf"] * (1 + (when == "after"))
    rules = rule("node-lost", "restart", 1)
    job = me.submit(trainer(*acts, "done"), rules, nodes=2, resilience=resilience)
    first = lose_supervisor(job, "kill")
    began = job.await_training(len(acts))[0]["at"]
    wait_for(lambda: time.time() > began + YOUNG, "Slurm to expect the batch script")
    cluster.boot(first)
    status = job.await_end()
    taken_over = ["node-lost restart"] * (when == "after")
    assert story(status) == ["succeeded", *taken_over, "node-lost resubmit", "none"]
    assert "restart became resubmit" in status["attempts"][-2]["note"]
    assert status["budgets"][0]["left"] == 0


def test_the_successor_warns_of_a_limit_that_is_shortened(me, cluster):
    resilience = SPARE | {"stopSignal": "SIGUSR1", "grace": "70s"}
    keys = {"timeLimit": "3m", "resilience": resilience}
    job = me.submit(trainer("deaf", "train"), RESTARTS, **keys)
    lose_supervisor(job, "kill")
    job.await_training(2)
    cluster.run("scontrol", "update", f"JobId={job.slurm_id}", "TimeLimit=1")
    assert story(job.await_end()) == ["failed", "node-lost restart", "time-limit"]
    assert job.marks(2, "saved")
    me.await_empty_queue()


@pytest.mark.native
def test_the_successor_gives_a_save_the_whole_of_a_preemptions_grace(me, cluster):
    # The save outlasts KillWait, so it fits only in the grace.
    keys = {"slurm": {"partition": "spot"}, "resilience": SPARE | {"stopSignal": "SIGUSR1"}}
    rules = (rule("node-lost", "restart"), rule("preempted", "requeue"))
    job = me.submit(trainer("deaf", "save:7", "done"), *rules, **keys)
    lose_supervisor(job, "kill")
    job.await_training(2)
    await_taken_out(job, 1)
    urgent = ("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null")
    cluster.run("sbatch", *urgent, "--wrap=true", user="ops")
    wait_for(lambda: job.state.attempts[1].end)
    assert job.state.attempts[1].end.ending.cause == "preempted"
    assert job.marks(2, "saved")
