"""`status` says how a job is going, and what would mend one that has failed."""

import shlex
from datetime import datetime

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import story, trainer

BAR = """
import os, sys, time
open(os.environ["DISPATCH_CHECKPOINT"] + "/weights", "w").close()
print("loading")
sys.stderr.write("\\r 10%|#   |\\r 20%|##  |")
time.sleep(600)
"""


def test_a_pending_job_has_slurms_reason_and_estimate(me, cluster):
    whole = ("--nodes=3", "--exclusive", "--time=90", "--output=/dev/null", "--wrap=sleep 900")
    other = cluster.run("sbatch", "--parsable", *whole, user="ops").stdout.strip()

    def end():
        asked = ("squeue", "-htR", "-j", other, "-o%e")
        return cluster.run(*asked, env={"SLURM_TIME_FORMAT": "%s"}, user="ops").stdout

    freed = int(wait_for(end, "the other job to start"))
    job = me.submit(["true"], timeLimit="10m")
    start = wait_for(lambda: job.status()["estimatedStart"], "an estimate", 120)
    assert datetime.fromisoformat(start).timestamp() == pytest.approx(freed, abs=90)
    shown = job.run("status").stdout
    assert "waiting for nodes to come free (Resources)" in shown
    assert "Start:   estimated for " in shown


def test_a_job_behind_one_with_no_limit_has_no_estimate(me, cluster):
    whole = ("--partition=spot", "--nodes=3", "--exclusive", "--output=/dev/null")
    cluster.run("sbatch", *whole, "--wrap=sleep 900", user="ops")
    wait_for(lambda: cluster.run("squeue", "-htR", user="ops").stdout, "the other job to start")
    job = me.submit(["true"], timeLimit="10m", slurm={"partition": "spot"})
    wait_for(lambda: me.queue("%S") != ["N/A"], "Slurm's date", 120)
    assert job.status()["estimatedStart"] is None


def test_a_running_job_has_its_time_its_last_line_and_its_last_save(me, cluster, home):
    job = me.submit([PYTHON, "-c", BAR], timeLimit="2h", checkpoint=str(home / "saves"))
    wait_for(lambda: job.status()["lastLine"] == " 20%|##  |", "the bar")
    status = job.status()
    assert 6600 < status["secondsLeft"] <= 7200
    assert status["secondsSinceCheckpoint"] >= status["secondsSinceOutput"] - 5
    cluster.run("scontrol", "update", f"JobId={job.slurm_id}", "TimeLimit=30")
    assert 1200 < job.status()["secondsLeft"] <= 1800
    shown = job.run("status").stdout
    assert all(each in shown for each in ("\nTime: ", "\nSaved: ", "\n  |  20%|##  |\n"))


@pytest.mark.native
def test_the_remedy_mends_a_job_that_ran_out_of_memory(me):
    job = me.submit(trainer("eat"), slurm={"memory": "300M"})
    remedy = job.await_end()["remedy"]
    assert f"\nRemedy:  {remedy}\n" in job.run("status").stdout
    me.cluster.run(*shlex.split(remedy))
    status = job.await_end()
    assert (story(status), status["remedy"]) == (["succeeded", "out-of-memory", "none"], None)


def test_the_remedy_gives_more_time_to_a_job_that_saved_nothing(me, cluster):
    job = me.submit(trainer("train", "done"), timeLimit="10m")
    job.await_training()
    cluster.admin("scontrol", "update", f"JobId={job.slurm_id}", "EndTime=now+2")
    cluster.run(*shlex.split(job.await_end()["remedy"]))
    assert [each["ranWith"]["timeLimit"] for each in job.await_end()["attempts"]] == ["10m", "20m"]
