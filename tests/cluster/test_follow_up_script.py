"""A follow-up job's script outlasts an outage, whatever becomes of the Python that it runs."""

from dunscaith.adapter import Request
from dunscaith_slurm import script
from tests.cluster.handle import wait_for


def submit_follow_up(cluster, home, then):
    """Submit a follow-up job's script with a stand-in for dunscaith, and return its id."""
    runtime = ("sh", "-c", f'echo "$SLURM_RESTART_COUNT." >>{home}/tries; {then}')
    paths = {"script": home / "follow-up.sbatch", "log": home / "away/follow-up.log"}
    request = Request(
        "x", "t", {}, runtime, work_dir="/", follow_up=True, requeueable=True, **paths
    )
    request.script.write_text(script.script(request))
    return cluster.run("sbatch", "--parsable", request.script).stdout.strip()


def await_slurm_state(cluster, job, state):
    wait_for(lambda: cluster.run("squeue", "-h", "-t", state, "-j", job).stdout, state, 120)


def test_a_follow_up_job_that_keeps_failing_goes_back_in_the_queue(cluster, home, monkeypatch):
    monkeypatch.setattr(script, "FOLLOW_UP_RETRY_TIMEOUT", 0)  # each run still tries once
    monkeypatch.setattr(script, "MOST_FOLLOW_UP_RESTARTS", 1)
    await_slurm_state(cluster, submit_follow_up(cluster, home, "exit 1"), "FAILED")
    assert (home / "tries").read_text().split() == [".", "1."]


def test_a_follow_up_job_that_hangs_is_requeued_at_its_limit_and_not_at_a_cancel(cluster, home):
    job, tries = submit_follow_up(cluster, home, "trap '' TERM; sleep 600"), home / "tries"
    wait_for(tries.exists, "its start")
    cluster.admin("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    wait_for(lambda: tries.read_text().split() == [".", "1."], "its restart", 120)
    cluster.run("scancel", job)
    await_slurm_state(cluster, job, "CANCELLED")
    assert tries.read_text().split() == [".", "1."]
