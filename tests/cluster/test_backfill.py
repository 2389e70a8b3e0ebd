"""`minTime`, a list of partitions, and a time limit that is not the one asked for."""

import time

import pytest

from tests.cluster.researcher import rule, story, trainer


def test_an_attempt_takes_a_shorter_slot_and_is_warned_of_its_end(me, cluster):
    held = ("--parsable", "--exclusive", "--output=/dev/null", "--wrap=sleep 900")
    cluster.run("sbatch", "--nodes=2", "--time=3", *held, user="ops")
    cluster.run("sbatch", "--nodes=3", "--time=10", *held, user="ops")
    resilience = {"stopSignal": "SIGUSR1", "grace": "50s"}
    keys = {"timeLimit": "2h", "slurm": {"minTime": "1m"}, "resilience": resilience}
    job = me.submit(trainer("train"), **keys)
    deadline = int(job.await_training()[0]["env"]["DISPATCH_DEADLINE"])
    times = cluster.run("squeue", "-hj", job.slurm_id, "-o%e", env={"SLURM_TIME_FORMAT": "%s"})
    assert deadline == int(times.stdout) < time.time() + 180
    assert story(job.await_end(180)) == ["failed", "time-limit"]
    [[(name, at), *_]] = job.marks(1, "signals")
    assert (name, deadline - 50.1 <= at < deadline) == ("SIGUSR1", True)


def test_the_warning_follows_a_limit_that_is_shortened(me, cluster):
    resilience = {"stopSignal": "SIGUSR1", "grace": "110s"}
    rules = rule("time-limit", "resubmit")
    job = me.submit(trainer("train", "done"), rules, timeLimit="10h", resilience=resilience)
    job.await_training()
    cluster.run("scontrol", "update", f"JobId={job.slurm_id}", "TimeLimit=2")
    assert story(job.await_end()) == ["succeeded", "time-limit resubmit", "none"]
    assert job.stop_signals(1, 0) == ["SIGUSR1"]
    assert job.marks(1, "saved")


@pytest.mark.parametrize("down", ["batch", "spot"])
def test_a_job_starts_in_whichever_of_its_partitions_can_take_it(me, cluster, down):
    cluster.admin("scontrol", "update", f"PartitionName={down}", "State=DOWN")
    job = me.submit(trainer("train"), slurm={"partition": ["batch", "spot"]})
    job.await_training()
    [other] = {"batch", "spot"} - {down}
    assert cluster.run("squeue", "-hj", job.slurm_id, "-o%P").stdout.split(",")[0].strip() == other


def test_min_time_is_what_the_limits_are_checked_against(me):
    me.write(["true"], timeLimit="1h", slurm={"minTime": "2h"})
    assert "minTime is longer than timeLimit" in me.run("submit", "job.json", check=False).stderr
    job = me.submit(["true"], timeLimit="100h", slurm={"minTime": "1h"})
    assert story(job.await_end()) == ["succeeded", "none"]
