"""Two clusters share the homes and the accounts, and so one record root."""

import json

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story, trainer

pytestmark = pytest.mark.site(profile="two-clusters")

# As /etc/slurm/slurm.conf does at a real site, this path means its own cluster on each host.
OWN = "/dev/shm/slurm.conf"
OTHER = "/run/other/slurm.conf"


@pytest.fixture
def hosts(cluster):
    """The options that run a command on each cluster's login node. n3 is the other's."""
    for host in ("login", "n1", "n2", "n3"):
        own = OTHER if host == "n3" else "/etc/slurm/slurm.conf"
        cluster.admin("ln", "-sf", own, OWN, host=host)
    there = {"host": "n3", "env": {"SLURM_CONF": OWN}}
    wait_for(lambda: "idle" in cluster.run("sinfo", "--clusters=other", check=False).stdout)
    yield {"env": {"SLURM_CONF": OWN}}, there
    cluster.admin("scontrol", "update", "PartitionName=far", "State=UP", **there)
    cluster.admin("scancel", "--user=hpc", **there)


def queue_there(me):
    listed = me.cluster.run("squeue", "--clusters=other", "--noheader", "--format=%j").stdout
    return [name for name in listed.split("\n") if name.startswith("job")]


def test_a_job_that_names_the_other_cluster_runs_and_recovers_there(me, hosts):
    rules = rule("non-zero-exit node-lost", "resubmit")
    job = me.submit(trainer("crash:1", "train"), rules, slurm={"cluster": "other"})
    assert "#SBATCH --clusters=other" in me.run("submit", "job.json", "--dry-run").stdout
    [place] = job.await_training(2)
    assert (place["env"]["SLURM_CLUSTER_NAME"], me.queue()) == ("other", [])
    assert any("follow-up" in name for name in queue_there(me))
    assert job.run("exec", "--", "printenv", "SLURMD_NODENAME").stdout == "o1\n"
    assert (job.status()["state"], job.status()["warning"]) == ("running", "")
    job.run("cancel")
    assert story(job.status()) == ["cancelled", "non-zero-exit resubmit", "cancelled"]
    wait_for(lambda: not queue_there(me))


def test_a_cluster_that_does_not_exist_is_named(me):
    me.write(trainer("done"), slurm={"cluster": "nowhere"})
    answer = me.run("submit", "job.json", check=False)
    assert (answer.returncode, "nowhere" in answer.stderr) == (3, True)


def test_a_watcher_counts_for_its_own_cluster_and_leaves_the_others_jobs_alone(me, cluster, hosts):
    here, there = hosts
    cluster.admin("scontrol", "update", "PartitionName=far", "State=DOWN", **there)
    me.run("reconcile", "--cron", **here)
    me.write(trainer("train"), [rule("node-lost", "resubmit")])
    near = me.job(me.run("submit", "job.json", **here).stdout)
    far = me.job(me.run("submit", "job.json", **there).stdout)
    assert (len(me.queue()), len(queue_there(me))) == (1, 2)

    version, passed = far.state.version, me.run("reconcile", "--cron", **here)
    assert (passed.stdout + passed.stderr, far.state.version) == ("", version)
    assert (
        "is on cluster other" in json.loads(far.run("status", "--json", **here).stdout)["warning"]
    )
    assert far.run("cancel", check=False, **here).returncode == 3
    assert (len(me.queue()), len(queue_there(me))) == (1, 2)
    me.run("reconcile", "--cron", **there)
    assert (queue_there(me), me.queue()) == ([], [near.slurm_id])
