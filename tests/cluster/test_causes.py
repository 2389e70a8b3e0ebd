"""Each of the twelve causes, provoked for real, gets its name and its rule's action."""

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer

with_and_without_accounts = pytest.mark.parametrize(
    "cluster", [{}, {"accounting": False}], ids=["accounts", "no-accounts"], indirect=True
)
QUICK_LEASE = {"nodeTimeout": "6s"}


def preempt(cluster, *demanded):
    """`demanded` are the options that the site wants of every job."""
    urgent = ("--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null")
    cluster.run("sbatch", *urgent, *demanded, "--wrap=true", user="ops")


@with_and_without_accounts
@pytest.mark.parametrize("partition", ["batch", "spot", "grace"])
def test_preempted(me, cluster, partition):
    job = me.submit(
        trainer("train", "done"),
        rule("preempted", "resubmit"),
        nodes=2,
        slurm={"partition": partition},
    )
    job.await_training()
    preempt(cluster)
    status = job.await_end()
    assert story(status) == ["succeeded", "preempted resubmit", "none"]
    assert len(set(slurm_ids(status))) == 2
    assert len(job.marks(1, "saved")) == 2
    assert [job.stop_signals(1, rank) for rank in (0, 1)] == [["SIGTERM"]] * 2
    me.await_empty_queue()


@with_and_without_accounts
@pytest.mark.parametrize("partition", ["batch", "grace"])
def test_a_preempted_job_is_requeued_once_whoever_does_it(me, cluster, partition):
    rules = rule("preempted", "requeue")
    job = me.submit(trainer("train", "done"), rules, slurm={"partition": partition})
    job.await_training()
    preempt(cluster)
    status = job.await_end()
    assert story(status) == ["succeeded", "preempted requeue", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert status["budgets"][0]["left"] == 1


def test_slurms_own_requeue_is_the_recovery_of_a_rule_that_would_resubmit(me, cluster):
    rules = rule("preempted", "resubmit"), rule("non-zero-exit", "requeue")
    job = me.submit(trainer("train", "done"), *rules)
    job.await_training()
    preempt(cluster)
    status = job.await_end()
    assert story(status) == ["succeeded", "preempted requeue", "none"]
    assert [budget["left"] for budget in status["budgets"]] == [1, 2]


@pytest.mark.parametrize(("action", "state"), [("escalate", "escalated"), ("hold", "held")])
def test_leaving_during_a_grace_is_not_undone_by_slurms_requeue(me, cluster, action, state):
    rules = rule("preempted", action), rule("non-zero-exit", "requeue")
    job = me.submit(trainer("train"), *rules, slurm={"partition": "grace"})
    job.await_training()
    first = job.slurm_id
    preempt(cluster)
    job.await_state(state)
    wait_for(lambda: first not in me.queue(), "the first job to leave the queue")
    assert job.marks(2, "started") == []


@with_and_without_accounts
def test_a_command_that_ignores_the_preemption_is_still_preempted(me, cluster):
    job = me.submit(trainer("deaf", "done"), rule("preempted", "resubmit"))
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted resubmit", "none"]


def test_saving_and_exiting_zero_is_not_success(me, cluster):
    job = me.submit(trainer("train"), slurm={"partition": "spot"})
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["failed", "preempted"]


def test_the_done_file_makes_it_success(me, cluster):
    job = me.submit(trainer("finish"), rule("preempted", "requeue"))
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "none"]
    me.await_empty_queue()


@with_and_without_accounts
@pytest.mark.parametrize("rank", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_node_lost(me, cluster, fault, rank):
    job = me.submit(
        trainer("train", "done"), rule("node-lost", "resubmit"), nodes=2, resilience=QUICK_LEASE
    )
    node = job.await_training()[rank]["node"]
    getattr(cluster, fault)(node)
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost resubmit", "none"]
    assert node in status["attempts"][0]["detail"]
    assert node not in status["attempts"][1]["nodes"]
    me.await_empty_queue()


@with_and_without_accounts
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_the_follow_up_job_recovers_the_loss_of_the_only_node(me, cluster, fault):
    job = me.submit(trainer("train", "done"), rule("node-lost", "resubmit"), resilience=QUICK_LEASE)
    getattr(cluster, fault)(job.await_training()[0]["node"])
    assert story(job.await_end()) == ["succeeded", "node-lost resubmit", "none"]
    assert job.state.attempts[0].end.by.role == "follow-up"


@pytest.mark.parametrize("rank", [0, 1], ids=["first", "second"])
def test_requeue_after_a_lost_node(me, cluster, rank):
    job = me.submit(trainer("train", "done"), rule("node-lost", "requeue"), nodes=2)
    cluster.kill(job.await_training()[rank]["node"])
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost requeue", "none"]
    assert status["budgets"][0]["left"] == 1


@with_and_without_accounts
@pytest.mark.native
def test_out_of_memory(me):
    rules = rule("out-of-memory", "restart"), rule("non-zero-exit", "escalate")
    job = me.submit(trainer("eat@1", "crash:137"), *rules, nodes=2, slurm={"memory": "200M"})
    status = job.await_end()
    assert story(status) == ["escalated", "out-of-memory restart", "non-zero-exit escalate"]
    assert status["attempts"][0]["detail"].startswith("host memory")
    assert status["attempts"][0]["failure"]["rank"] == 1


@with_and_without_accounts
def test_time_limit(me):
    job = me.submit(trainer("train", "done"), rule("time-limit", "resubmit"), timeLimit="10m")
    job.await_training()
    me.cluster.run("scontrol", "update", f"JobId={job.slurm_id}", "EndTime=now+1")
    assert story(job.await_end()) == ["succeeded", "time-limit resubmit", "none"]
    assert job.marks(1, "saved")


@with_and_without_accounts
def test_non_zero_exit(me):
    job = me.submit(trainer("crash:3@2"), nodes=2, procsPerNode=2)
    status = job.await_end()
    assert story(status) == ["failed", "non-zero-exit"]
    [attempt] = status["attempts"]
    assert (attempt["exitCode"], attempt["failure"]["rank"]) == (3, 2)
    screen = job.run("status").stdout
    assert f"rank 2 on {attempt['nodes'][1]}, exit code 3" in screen
    assert "the loss is not a number" in screen
    assert attempt["failure"]["log"] in screen
    assert len(screen.splitlines()) <= 24
    me.await_empty_queue()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"command": ["no-such-program"]}, "no-such-program cannot be run"),
        ({"workDir": "/no/such/place"}, "workDir /no/such/place"),
        ({"launch": {"setup": ["echo no such module", "false"]}}, "no such module"),
        ({"command": ["no-such-program"], "launch": {"setup": ["true"]}}, "no-such-program"),
        ({"slurm": {"srunArgs": ["--no-such-option"]}}, "srun"),
    ],
    ids=["program", "workDir", "setup", "program-after-setup", "srun"],
)
def test_launch_failed(me, keys, said):
    job = me.submit(**{"command": trainer("done"), **keys})
    status = job.await_end()
    assert story(status) == ["failed", "launch-failed"]
    assert said in status["attempts"][0]["detail"]
    assert job.marks(1, "started") == []


@with_and_without_accounts
def test_a_missing_python_is_a_failed_launch(me, home):
    me.configure("python: /no/such/python")
    job = me.submit(trainer("done"))
    assert job.run("wait", check=False).returncode == 1
    status = job.status()
    assert story(status) == ["failed", "launch-failed"]
    assert "/no/such/python" in status["attempts"][0]["detail"]


@with_and_without_accounts
def test_an_unwritable_log_is_a_failed_launch(me, cluster):
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit(trainer("done"))
    directory = job.record.paths.attempt(1).directory
    directory.chmod(0o555)
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    job.run("wait", check=False)
    status = job.status()
    assert story(status) == ["failed", "launch-failed"]
    assert str(directory) in status["attempts"][0]["detail"]


@pytest.mark.site(conf=["Prolog=/run/prolog"])
@pytest.mark.parametrize("action", ["resubmit", "requeue"])
def test_a_failed_prolog_is_a_failed_launch(me, cluster, action):
    for node, program in {"n1": "false", "n2": "true", "n3": "true"}.items():
        cluster.admin("ln", "-sf", f"/bin/{program}", "/run/prolog", host=node)
    me.watch()
    job = me.submit(trainer("done"), rule("launch-failed", action))
    job.reconcile_until(lambda state: state.finished)
    assert story(job.status()) == ["succeeded", "launch-failed resubmit", "none"]
    me.await_empty_queue()


def shrink_partition(cluster):
    cluster.admin("scontrol", "update", "PartitionName=batch", "MaxTime=5")


def test_no_capacity_escalates_by_its_rule(me, cluster):
    me.watch()
    rules = rule("non-zero-exit", "resubmit"), rule("no-capacity", "escalate")
    job = me.submit(trainer("trip"), *rules, timeLimit="1h")
    job.await_training()
    shrink_partition(cluster)
    me.tell("trip")
    job.reconcile_until(lambda state: state.finished)
    status = job.status()
    assert story(status) == ["escalated", "non-zero-exit resubmit", "no-capacity escalate"]
    assert "Partition" in status["attempts"][1]["detail"]
    me.await_empty_queue()


def test_no_capacity_without_a_rule_keeps_waiting_and_says_why(me, cluster):
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "resubmit"), timeLimit="1h")
    job.await_training()
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DRAIN")
    me.tell("trip")
    wait_for(lambda: job.state.cause == "no-capacity")
    status = job.status()
    assert (status["state"], status["cause"]) == ("pending", "no-capacity")
    assert "not available" in status["reason"]
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    job.run("wait")
    assert job.status()["budgets"][0]["left"] == 1


def submit_pending(me, *rules):
    me.cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    me.watch()
    return me.submit(trainer("done"), *rules)


def test_held_escalates_by_its_rule(me, cluster):
    job = submit_pending(me, rule("held", "escalate"))
    cluster.admin("scontrol", "hold", job.slurm_id)
    me.run("reconcile")
    assert story(job.status()) == ["escalated", "held escalate"]
    me.await_empty_queue()


def test_released_escalates_by_its_rule(me, cluster):
    job = submit_pending(me, rule("released", "escalate"))
    cluster.run("scontrol", "hold", job.slurm_id)
    me.run("reconcile")
    cluster.run("scontrol", "release", job.slurm_id)
    me.run("reconcile")
    assert story(job.status()) == ["escalated", "released escalate"]


def test_an_administrators_hold_is_recorded_and_never_undone(me, cluster):
    job = submit_pending(me)
    cluster.admin("scontrol", "hold", job.slurm_id)
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert "an administrator held the job" in me.run("reconcile").stdout
    assert "administrator" in job.run("release", check=False).stderr
    assert (job.status()["state"], me.queue("%r")) == ("held", ["JobHeldAdmin"])
    cluster.admin("scontrol", "release", job.slurm_id)
    assert story(job.await_end()) == ["succeeded", "none"]
    assert "released" in job.run("events").stdout


def test_the_owner_releases_a_hold_that_an_administrator_has_handed_over(me, cluster):
    job = submit_pending(me)
    cluster.admin("scontrol", "hold", job.slurm_id)
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert "an administrator held the job" in me.run("reconcile").stdout
    cluster.admin("scontrol", "uhold", job.slurm_id)
    assert me.queue("%r") == ["JobHeldUser"]
    job.run("release")
    assert story(job.await_end()) == ["succeeded", "none"]


@with_and_without_accounts
@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("requeue", ["succeeded", "requeued requeue", "none"]),
        ("escalate", ["escalated", "requeued escalate"]),
    ],
    ids=["requeue", "escalate"],
)
def test_requeued(me, cluster, action, expected):
    job = me.submit(trainer("train", "done"), rule("requeued", action))
    job.await_training()
    cluster.admin("scontrol", "requeue", job.slurm_id)
    assert story(job.await_end()) == expected
    me.await_empty_queue()
    assert len(job.marks(2, "started")) == (action == "requeue")


@pytest.mark.parametrize(
    ("user", "expected", "who"),
    [
        ("hpc", ["succeeded", "cancelled resubmit", "none"], "its owner"),
        ("root", ["escalated", "cancelled escalate"], "an administrator (uid 0)"),
    ],
    ids=["owner", "administrator"],
)
def test_cancelled(me, cluster, user, expected, who):
    job = me.submit(trainer("train", "done"), rule("cancelled", "resubmit"))
    job.await_training()
    cluster.run("scancel", job.slurm_id, user=user)
    status = job.await_end()
    assert story(status) == expected
    assert who in status["attempts"][0]["detail"]


@with_and_without_accounts
def test_a_cancel_is_no_crash_and_no_success(me, cluster):
    job = me.submit(trainer("train"), rule("non-zero-exit", "restart"), nodes=2)
    job.await_training()
    cluster.admin("scancel", job.slurm_id)
    assert story(job.await_end()) == ["cancelled", "cancelled"]
    me.await_empty_queue()


@pytest.mark.site(accounting=False, conf=["MinJobAge=2"])
def test_unknown(me, cluster):
    me.watch()
    job = me.submit(trainer("train", "done"), rule("unknown", "resubmit"))
    node = job.await_training()[0]["node"]
    for signal in ("STOP", "KILL"):
        cluster.admin("pkill", "--signal", signal, "--uid", "hpc", host=node)
    forgotten = lambda: not cluster.run("squeue", "-h", "-t", "all", "--me").stdout  # noqa: E731
    wait_for(forgotten, "Slurm to forget the job", 120)
    job.reconcile_until(lambda state: state.finished)
    assert story(job.status()) == ["succeeded", "unknown resubmit", "none"]
