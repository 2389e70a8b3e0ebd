"""The five actions, their budgets, and the owner's word."""

import json
from datetime import datetime

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer


def test_restart_stays_in_the_allocation_and_backs_off_until_the_budget_ends(me):
    job = me.submit(trainer("crash:3@1"), rule("non-zero-exit", "restart", 3), nodes=2)
    status = job.await_end()
    restarts = ["non-zero-exit restart"] * 3
    assert story(status) == ["escalated", *restarts, "non-zero-exit escalate"]
    assert len(set(slurm_ids(status))) == 1
    assert [attempt.delay.seconds for attempt in job.state.attempts] == [0, 0, 2, 4]
    assert status["attempts"][2]["downtimeSeconds"] >= 4
    assert status["budgets"][0]["left"] == 0
    said = job.run("status").stdout
    assert "the rule for non-zero-exit has spent its budget of 3" in said
    assert "Budget:  0 of 3 retries left for non-zero-exit (by restart)" in said
    me.await_empty_queue()


def test_requeue_keeps_the_slurm_job_and_each_attempts_log(me):
    job = me.submit(trainer("crash:3", "done"), rule("non-zero-exit", "requeue"))
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit requeue", "none"]
    assert len(set(slurm_ids(status))) == 1
    assert "attempt 1 rank 0 starts" in job.run("logs", "--attempt", 1).stdout
    assert job.run("logs").stdout == "attempt 2 rank 0 starts\n"
    batch_log = job.record.paths.attempt(1).batch_log.read_text()
    assert "restart 0" in batch_log
    assert "restart 1" in batch_log


def test_a_requeue_that_slurm_refuses_widens_to_resubmit_on_the_same_budget(me, cluster):
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "requeue"))
    job.await_training()
    cluster.run("scontrol", "update", f"JobId={job.slurm_id}", "Requeue=0")
    me.tell("trip")
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert "requeue became resubmit" in status["attempts"][0]["note"]
    assert status["budgets"][0]["left"] == 1


def test_a_requeue_past_the_budget_never_starts_the_command(me, cluster):
    me.watch()
    job = me.submit(trainer("train"), rule("requeued", "requeue", 1))
    for attempt in (1, 2):
        job.await_training(attempt)
        cluster.admin("scontrol", "requeue", job.slurm_id)
    assert story(job.await_end()) == ["escalated", "requeued requeue", "requeued escalate"]
    me.await_empty_queue()
    assert job.marks(3, "started") == []


@pytest.mark.parametrize("by", ["dunscaith", "scontrol"])
def test_hold_waits_in_slurm_until_it_is_released(me, cluster, by):
    job = me.submit(trainer("crash:3", "done"), rule("non-zero-exit", "hold"))
    wait_for(lambda: job.state.state == "held" and job.state.attempt.handle)
    assert "JobHeldUser" in me.queue("%r")
    assert f"dunscaith release {job.id}" in job.status()["next"]
    if by == "dunscaith":
        job.run("release")
    else:
        cluster.run("scontrol", "release", job.slurm_id)
    assert story(job.await_end()) == ["succeeded", "non-zero-exit hold", "none"]


def test_a_hold_escalates_at_its_deadline(me):
    me.watch()
    job = me.submit(trainer("crash:3"), rule("non-zero-exit", "hold", **{"for": "3s"}))
    job.reconcile_until(lambda state: state.finished)
    status = job.status()
    assert (status["state"], status["cause"]) == ("escalated", "non-zero-exit")
    assert "within 3s" in status["reason"]
    me.await_empty_queue()


def test_resubmit_reopens_an_escalated_job_with_fresh_budgets(me):
    acts = ("crash:3", "crash:3", "crash:3", "done")
    job = me.submit(trainer(*acts), rule("non-zero-exit", "restart", 1))
    assert job.await_end()["state"] == "escalated"
    job.run("resubmit")
    assert story(job.await_end())[-2:] == ["non-zero-exit restart", "none"]


def test_the_owners_cancel_fires_no_rule(me):
    job = me.submit(trainer("train"), rule("cancelled non-zero-exit", "resubmit"), nodes=2)
    job.await_training()
    assert "only a finished job" in job.run("resubmit", check=False).stderr
    job.run("cancel")
    me.await_empty_queue()
    assert me.run("reconcile").stdout == ""
    assert story(job.status()) == ["cancelled", "cancelled"]
    assert len(job.marks(1, "saved")) == 2
    assert job.run("wait", check=False).returncode == 1


def test_a_cancel_holds_while_the_controller_is_down(me, cluster):
    job = me.submit(trainer("train"))
    job.await_training()
    cluster.stop_controller()
    assert job.run("cancel", check=False).returncode == 3
    wait_for(lambda: job.marks(1, "saved"), "the supervisor to read the cancel")
    cluster.start_controller()
    me.await_empty_queue()
    assert job.status()["state"] == "cancelled"


def test_the_owners_hold_of_a_running_job_holds_its_next_attempt(me):
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "restart"))
    job.await_training()
    assert "the next will be held" in job.run("hold").stderr
    me.tell("trip")
    wait_for(lambda: me.queue("%r") == ["JobHeldUser"])
    assert job.status()["state"] == "held"
    job.run("release")
    assert job.await_end()["state"] == "succeeded"


def test_nothing_is_submitted_while_the_root_is_paused(me):
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "requeue"))
    job.await_training()
    (me.root / "paused").touch()
    assert "paused" in me.run("submit", "job.json", check=False).stderr
    me.tell("trip")
    me.await_empty_queue()
    me.run("reconcile")
    assert me.queue() == []
    assert "paused" in job.status()["next"]
    (me.root / "paused").unlink()
    job.run("wait")
    assert job.status()["budgets"][0]["left"] == 1


def test_a_job_recovers_from_a_crash_during_a_controller_outage(me, cluster):
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "restart"))
    job.await_training()
    cluster.stop_controller()
    me.tell("trip")
    wait_for(job.record.paths.attempt(1).supervisor_report.exists)
    status = job.status()
    assert status["state"] == "running"
    assert "the record as of" in status["warning"]
    cluster.start_controller()
    assert story(job.await_end()) == ["succeeded", "non-zero-exit restart", "none"]


def test_a_later_attempt_from_crons_bare_environment_equals_the_first(me, cluster, home):
    (home / "work").mkdir()
    me.watch()
    job = me.submit(
        [PYTHON, str(home / "trainer.py"), "train", "done"],
        rule("cancelled", "resubmit"),
        workDir="work",
        env={"GIVEN": "in the file"},
        checkpoint=str(home / "saves"),
        shell={"VIRTUAL_ENV": "/my/venv"},
    )
    [first] = job.await_training()
    (me.root / "paused").touch()
    cluster.run("scancel", job.slurm_id)
    me.await_empty_queue()
    (me.root / "paused").unlink()
    program = cluster.run("which", "dunscaith").stdout.strip()
    bare = ("env", "-i", program, "reconcile", "--root", me.root)
    wait_for(lambda: cluster.run(*bare, cwd="/") and job.state.finished)
    [second] = job.marks(2, "started")

    def lasting(place):
        own = ("SLURM", "SRUN", "DISPATCH_", "MASTER_", "PET_MASTER", "HOSTNAME")
        return {name: value for name, value in place["env"].items() if not name.startswith(own)}

    assert lasting(first) == lasting(second)
    assert lasting(second).items() >= {"VIRTUAL_ENV": "/my/venv", "GIVEN": "in the file"}.items()
    assert first["cwd"] == second["cwd"] == str(home / "work")
    assert [each["env"]["DISPATCH_LAST_CAUSE"] for each in (first, second)] == ["none", "cancelled"]
    assert second["env"]["DISPATCH_CHECKPOINT"] == str(home / "saves")
    assert (home / "saves").is_dir()


def test_notify_gives_its_command_the_status(me, home):
    notify = {"command": ["sh", "-c", "cat >>told"], "on": ["held", "succeeded"]}
    rules = rule("non-zero-exit", "hold")
    job = me.submit(trainer("crash:3", "done"), rules, resilience={"notify": notify})
    wait_for((home / "told").exists)
    job.run("release")
    job.await_end()
    me.await_empty_queue()
    told = [json.loads(line) for line in (home / "told").read_text().splitlines()]
    assert [(each["id"], each["state"]) for each in told] == [(job.id, s) for s in notify["on"]]
    assert datetime.fromisoformat(told[0]["attempts"][0]["ended"]).tzinfo
    assert list((me.root / "active").iterdir()) == []
