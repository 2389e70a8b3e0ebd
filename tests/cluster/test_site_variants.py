"""Other rules of the kinds that the profiles have, each made for one test."""

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer
from tests.cluster.test_sites import causes

pytestmark = pytest.mark.site(profile="accounts routing")

FILTER = "/etc/slurm/job_submit.lua"
FROM_A_NODE = 'string.match(job.alloc_node or "", "^n%d")'
NO_LIMITS = "MinTRESPerJob=cpu=-1,node=-1,gres/gpu=-1 MaxSubmitJobsPerUser=-1"


class Administrator:
    def __init__(self, cluster):
        self.cluster = cluster

    def filter(self, submit="", modify=""):
        """Slurm reads the script again when its date has risen by a second."""
        text = "".join(
            f"function slurm_job_{name}(job) {rule} return slurm.SUCCESS end\n"
            for name, rule in (("submit", submit), ("modify", modify))
        )
        script = 'was=$(stat -c %Y "$0"); cat >"$0"; touch -d "@$((was + 1))" "$0"'
        self.cluster.admin("sh", "-c", script, FILTER, input=text, host="slurmctld")

    def limit(self, limits, qos="normal"):
        self.cluster.admin("sacctmgr", "-i", "add", "qos", qos, check=False)
        self.cluster.admin(
            "sacctmgr", "-i", "modify", "qos", qos, "set", *limits.split(), check=False
        )

    def partition(self, *settings):
        self.cluster.admin("scontrol", "update", "PartitionName=batch", *settings)


@pytest.fixture
def site(cluster):
    (site := Administrator(cluster)).filter()
    yield site
    site.filter()
    site.limit(NO_LIMITS)


def lose_the_first_node(me, **keys):
    """Returns what the job's follow-up asked for."""
    keys = {"timeLimit": "20m"} | keys
    job = me.submit(trainer("train", "done"), rule("node-lost", "resubmit"), **keys)
    job.await_training()
    script = job.record.paths.attempt(1).follow_up_script.read_text()
    first, *others = job.state.attempt.claim.nodes
    me.cluster.kill(first)
    for node in others:  # so that no shim is left to do the follow-up's work
        me.cluster.admin("pkill", "--signal", "KILL", "--uid", "hpc", host=node, check=False)
    assert causes(job.await_end(180)) == ["succeeded", "node-lost", "none"]
    return script


def test_a_partitions_own_qos_with_a_least_number_of_cpus(me, site):
    site.limit("MinTRESPerJob=cpu=3", qos="large")
    site.partition("QOS=large")
    assert "--cpus-per-task=3" in lose_the_first_node(me, slurm={"cpusPerNode": 3})


@pytest.mark.parametrize("by", ["the QOS", "the partition"])
def test_a_time_limit_that_is_shorter_than_a_follow_ups(me, site, by):
    site.limit("MaxWall=5", qos="brief")
    site.partition("QOS=brief" if by == "the QOS" else "MaxTime=5")
    assert "--time=5\n" in lose_the_first_node(me, timeLimit="5m")


def test_submit_warns_of_a_minimum_that_slurm_might_round_up_to(me, site):
    site.limit("MinTRESPerJob=cpu=3", qos="large")
    site.partition("QOS=large")
    me.write(trainer("done"), timeLimit="5m")
    assert (
        "may never start: QOS large requires at least cpu=3" in me.run("submit", "job.json").stderr
    )


def test_a_repeated_submit_never_ends_the_job_that_holds_its_key(me, site):
    rules, keyed = rule("non-zero-exit", "hold"), ["--key", "nightly"]
    job = me.submit(trainer("crash:1"), rules, timeLimit="5m", flags=keyed)
    wait_for(lambda: me.queue("%r") == ["JobHeldUser"], "the held job alone")
    site.limit("MinTRESPerJob=gres/gpu=1")
    assert me.job(me.run("submit", "job.json", *keyed).stdout).id == job.id
    assert job.state.state == "held"


def test_a_least_number_of_nodes(me, site):
    site.partition("MinNodes=2")
    assert "--nodes=2" in lose_the_first_node(me, nodes=2)


def test_a_minimum_that_is_refused_at_submission(me, site):
    site.limit("MinTRESPerJob=gres/gpu=2 Flags=DenyOnLimit", qos="strict")
    site.partition("QOS=strict")
    assert "--gres=gpu:2" in lose_the_first_node(me, gpusPerNode=2)


def test_one_job_by_qos_where_no_job_may_be_changed(me, site):
    site.limit("MaxSubmitJobsPerUser=1")
    site.filter(modify="do return slurm.ERROR end")
    job = me.submit(trainer("crash:1", "done"), rule("non-zero-exit", "resubmit"))
    status = job.await_end()
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert len(set(slurm_ids(status))) == 2


def test_where_nothing_can_recover_a_lost_node_submit_says_so(me, site):
    site.limit("MaxSubmitJobsPerUser=1")
    site.filter(submit="job.requeue = 0", modify="do return slurm.ERROR end")
    me.write(trainer("done"), [rule("node-lost", "resubmit")])
    warned = me.run("submit", "job.json", "--wait").stderr
    me.await_empty_queue()
    refused = me.run("submit", "job.json", check=False)
    assert "nor can the job be requeued" in warned
    assert (refused.returncode, "rule 0 is unverified" in refused.stderr) == (2, True)
    for words in ("QOSMaxSubmitJobPerUserLimit", "dunscaith cron install"):
        assert words in warned
        assert words in refused.stderr


@pytest.mark.parametrize("way", ["a filter", "AllocNodes", "a wrapper"])
def test_each_way_to_keep_compute_nodes_from_submitting(me, site, way):
    shell = None
    if way == "a filter":
        site.filter(f"if {FROM_A_NODE} then return slurm.ERROR end")
    elif way == "AllocNodes":
        site.partition("AllocNodes=login")
    else:
        notice = "echo 'NOTIFICATION: use a login node'; exit"
        shell = me.wrap("sbatch", f'[[ $HOSTNAME == login ]] || {{ {notice}; }}; exec $real "$@"')
    rules = rule("non-zero-exit time-limit", "resubmit")
    job = me.submit(trainer("crash:1", "done"), rules, shell=shell)
    assert story(job.await_end()) == ["succeeded", "non-zero-exit requeue", "none"]
    me.await_empty_queue()
    planned = me.run("submit", "job.json", "--dry-run", env=shell)
    assert "#SBATCH --requeue" in planned.stdout
    assert "no job can be submitted from a compute node" in planned.stderr


def test_a_filter_that_overrules_the_jobs_own_partition(me, site):
    site.filter('job.partition = "grace"')
    job = me.submit(trainer("done"), timeLimit="2h", slurm={"partition": "batch"})
    assert story(job.await_end()) == ["succeeded", "none"]
