"""A job gets into the queue once, or is refused with the reason."""

import json
import signal

import pytest

from tests.cluster.handle import KIND, wait_for
from tests.cluster.researcher import rule, story, trainer

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
FIRST_CALL = 'mkdir "$home/called" 2>/dev/null'


def submitted(cluster):
    """The names of all the jobs that Slurm remembers from this test."""
    rows = cluster.run("squeue", "--me", "-h", "-t", "all", "-o", "%Z|%o|%j").stdout.splitlines()
    return [
        row.split("|")[2] for row in rows if str(cluster.run("pwd").stdout.strip()) + "/" in row
    ]


def test_a_job_that_sbatch_took_and_did_not_confirm_is_adopted(me, cluster):
    shell = me.wrap("sbatch", f'$real "$@" >/dev/null; echo "{TIMED_OUT}" >&2; exit 1')
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit(trainer("done"), shell=shell)
    assert me.queue() == [job.slurm_id]
    assert f"adopted job {job.slurm_id}" in job.run("events").stdout
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert story(job.await_end()) == ["succeeded", "none"]


def test_a_submit_that_is_killed_after_sbatch_leaves_no_orphan(me, cluster):
    shell = me.wrap("sbatch", '$real "$@"; kill -KILL $PPID')
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    me.write(trainer("done"))
    assert me.run("submit", "job.json", env=shell, check=False).returncode == 128 + signal.SIGKILL
    assert "adopted" in me.run("reconcile").stdout
    assert me.run("reconcile").stdout == ""
    assert len(submitted(cluster)) == 1


def test_a_twin_that_arrives_late_never_runs_the_command(me, cluster, home):
    late = f'printf "%q " "$@" >"$home/late"; echo "{TIMED_OUT}" >&2; exit 1'
    shell = me.wrap("sbatch", f'if {FIRST_CALL}; then {late}; fi; exec $real "$@"')
    job = me.submit(trainer("train"), shell=shell)
    job.await_training()
    twin = cluster.run("bash", "-c", f"sbatch {(home / 'late').read_text()}").stdout.strip()
    wait_for(lambda: f"job {twin} was not let start" in job.run("events").stdout)
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "none"]


@pytest.mark.site(conf=["MinJobAge=2"])
def test_accounts_find_a_forgotten_job_whatever_the_time_zone(me, cluster):
    shell = me.wrap("sbatch", '$real "$@" | xargs /usr/bin/scancel; kill -KILL $PPID')
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    me.write(trainer("done"))
    me.run("submit", "job.json", env={**shell, "TZ": "Pacific/Honolulu"}, check=False)
    wait_for(lambda: not submitted(cluster), "Slurm to forget the job", 120)
    assert "adopted" in me.run("reconcile", env={"TZ": "Pacific/Kiritimati"}).stdout
    assert story(json.loads(me.run("status", "job", "--json").stdout)) == ["cancelled"] * 2


def test_a_passing_refusal_spends_no_budget(me, home):
    busy = "sbatch: error: Batch job submission failed: Resource temporarily unavailable"
    refuse = f'rm "$home/busy" 2>/dev/null && {{ echo "{busy}" >&2; exit 1; }}'
    shell = me.wrap("sbatch", f'[[ $1 == --test-only ]] || {{ {refuse}; }}; exec $real "$@"')
    job = me.submit(trainer("trip", "done"), rule("non-zero-exit", "resubmit", 1), shell=shell)
    (home / "busy").touch()
    me.tell("trip")
    assert story(job.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert "not submitted (busy)" in job.run("events").stdout


def test_neither_the_shell_nor_a_wrappers_banner_changes_anything(me, cluster):
    banner = 'echo "Welcome! You have 4242 hours"; echo "7 notices" >&2'
    for tool in ("sbatch", "squeue", "sacct", "scontrol", "sinfo"):
        path = me.wrap(tool, f'{banner}; SBATCH_TIMELIMIT=7 $real "$@" || exit; echo Goodbye')
    shell = {
        **path,
        "SBATCH_TIMELIMIT": "5",
        "SBATCH_ARRAY_INX": "1-3",
        "SBATCH_PARTITION": "grace",
        "SQUEUE_STATES": "CD",
        "SQUEUE_PARTITION": "urgent",
        "SACCT_FORMAT": "User",
        "SLURM_CLUSTERS": "other",
        "SLURM_TIME_FORMAT": "relative",
        "SLURM_NTASKS": "9",
        "SLURM_JOB_ID": "999",
        "SLURM_RESTART_COUNT": "4",
        "SLURM_MEM_PER_CPU": "1",
        "CUDA_VISIBLE_DEVICES": "7",
        "SSH_AUTH_SOCK": "/gone",
        "RANK": "5",
        "TMPDIR": "/gone",
    }
    rules = rule("non-zero-exit", "resubmit")
    job = me.submit(trainer("crash:1", "train"), rules, timeLimit="12h", shell=shell)
    [place] = job.await_training(2)
    assert me.queue("%l,%P") == ["12:00:00,grace"]
    assert "SSH_AUTH_SOCK" not in place["env"]
    assert place["env"].get("CUDA_VISIBLE_DEVICES") is None
    assert place["env"].get("TMPDIR") != "/gone"
    assert json.loads(job.run("status", "--json", env=shell).stdout)["warning"] == ""


def test_a_cluster_that_only_slurm_conf_finds_is_found_again_without_it(me, cluster, home):
    needs_it = f'[[ $SLURM_CONF == {home}/site/slurm.conf ]] && exec $real "$@"'
    (home / "site").symlink_to("/etc/slurm")
    shell = me.wrap("squeue", needs_it) | {"SLURM_CONF": "site/slurm.conf"}
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit(trainer("done"), shell=shell)
    assert cluster.run("env", "-u", "SLURM_CONF", "dunscaith", "reconcile").stderr == ""
    assert "the partition is closed" in job.run("status").stdout


def test_a_failed_or_empty_answer_changes_nothing(me, home):
    me.wrap("sacct", 'echo "JobIDRaw|State|End|JobName"')
    shell = me.wrap("squeue", '[[ -e $home/mute ]] && exit "$(<"$home/mute")"; exec $real "$@"')
    job = me.submit(trainer("train"), rule("unknown", "resubmit"), shell=shell)
    job.await_training()
    version = job.state.version
    for code in "01":
        (home / "mute").write_text(code)
        assert me.run("reconcile", check=False).returncode == 3
    assert job.state.version == version


@pytest.mark.parametrize(
    ("keys", "code", "said"),
    [
        ({"nodes": 4}, 2, "asks for 4 nodes and partition batch has 3"),
        ({"nodes": 3, "resilience": {"spareNodes": 1}}, 2, "spares included"),
        ({"timeLimit": "49h"}, 2, "longer than the 48h that partition batch allows"),
        ({"gpusPerNode": 3}, 1, "Requested node configuration is not available"),
        ({"slurm": {"partition": "nowhere"}}, 1, "nvalid partition"),
    ],
    ids=["nodes", "spares", "time", "gpus", "partition"],
)
def test_a_job_that_could_never_start_is_refused(me, keys, code, said):
    me.write(trainer("done"), **keys)
    answer = me.run("submit", "job.json", check=False)
    assert (answer.returncode, answer.stdout) == (code, "")
    assert said in answer.stderr
    assert me.queue() == []
    assert list(me.root.glob("active/*")) == []


@pytest.mark.parametrize(("limit", "in_slurm"), [("0s", "2-00:00:00"), ("61s", "2:00")])
def test_a_limit_is_rounded_up_and_zero_is_the_partitions(me, limit, in_slurm):
    me.submit(trainer("train"), timeLimit=limit).await_training()
    assert me.queue("%l") == [in_slurm]


def test_a_dry_run_prints_the_script_and_the_grades_and_changes_nothing(me, cluster):
    rules = rule("preempted", "restart"), rule("node-lost", "hold"), rule("held", "escalate")
    me.write(["torchrun", "train.py"], rules, nodes=2, gpusPerNode=2)
    answer = me.run("submit", "job.json", "--dry-run", check=False)
    assert answer.returncode == 2
    for words in ("rule 0 is unenforced", "preempted -> resubmit", "rule 2 is unverified"):
        assert words in answer.stderr
    assert "rule 1 (hold): enforced" in answer.stderr
    accept = ("--accept-unenforced", 0, "--accept-unverified", 2)
    script = me.run("submit", "job.json", "--dry-run", *accept).stdout
    assert "to start at" in cluster.run("sbatch", "--test-only", input=script).stderr
    assert not me.root.exists()
    assert submitted(cluster) == []


def test_out_of_memory_is_verified_only_where_memory_is_enforced(me):
    me.write(trainer("done"), [rule("out-of-memory", "restart")])
    answer = me.run("submit", "job.json", "--dry-run", "--json", check=False)
    [graded] = json.loads(answer.stdout)["rules"]
    assert graded["grade"] == {"native": "enforced", "docker": "unverified"}[KIND]


@pytest.mark.site(memory_limits=False, accounting=False, gpus=False)
def test_rules_are_graded_against_the_site(me):
    me.write(trainer("done"), [rule("out-of-memory", "restart"), rule("cancelled", "resubmit")])
    said = me.run("submit", "job.json", check=False).stderr
    assert "rule 0 is unverified: this cluster does not enforce memory" in said
    assert "rule 1 is unverified: without accounting" in said
    assert "warning: this cluster keeps no accounts" in said
    me.run("submit", "job.json", "--accept-unverified", "0,1", "--wait")


def test_only_a_pass_from_cron_makes_a_watcher_and_a_watcher_needs_no_follow_up(me):
    me.write(trainer("train"), [rule("held", "escalate"), rule("node-lost", "resubmit")])
    me.run("reconcile")
    assert "dunscaith cron install" in me.run("submit", "job.json", check=False).stderr
    me.watch()
    me.run("submit", "job.json")
    assert len(me.queue()) == 1


def test_racing_submits_with_one_key_make_one_job(me, cluster):
    me.write(trainer("train"))
    keyed = ("submit", "job.json", "--key", "nightly")
    racers = [cluster.start("dunscaith", *keyed) for _ in range(4)]
    [printed] = {racer.communicate()[0] for racer in racers}
    assert [racer.returncode for racer in racers] == [0] * 4
    assert me.run(*keyed, "--again").stdout == printed
    me.tell("finish")
    me.job(printed).await_end()
    assert me.run(*keyed).stdout == printed
    assert len(submitted(cluster)) == 1
    held = f"job {printed.strip()} has this key and is succeeded; nothing would be submitted"
    assert held in me.run(*keyed, "--dry-run").stderr
    assert json.loads(me.run(*keyed, "--dry-run", "--json").stdout)["keyHolder"] == printed.strip()
    assert "has this key" not in me.run(*keyed, "--dry-run", "--again").stderr
    assert me.run(*keyed, "--again").stdout != printed


def test_of_racing_submits_with_one_checkpoint_one_is_queued(me, cluster, home):
    me.write(trainer("train"), checkpoint=str(home / "saves"))
    racers = [cluster.start("dunscaith", "submit", "job.json") for _ in range(3)]
    [winner] = [word for racer in racers for word in racer.communicate()[0].split()]
    assert sorted(racer.returncode for racer in racers) == [0, 2, 2]
    refused = me.run("submit", "job.json", "--dry-run", check=False)
    assert (refused.returncode, f"job {winner} (job) is unfinished" in refused.stderr) == (2, True)
    assert len(me.queue()) == 1
