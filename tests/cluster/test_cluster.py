"""The test cluster is what the other tests take it for."""

import signal
from pathlib import Path

import pytest

from tests.cluster.handle import NODES, PYTHON, Cluster, wait_for

USE_300_MB = (PYTHON, "-c", "b'x' * 300_000_000")


def submit(cluster, script, *options):
    return cluster.run("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()


def state(cluster, job):
    return cluster.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").stdout.strip()


def config(cluster):
    answer = cluster.run("scontrol", "show", "config")
    assert answer.stderr == ""
    rows = (line.partition("=") for line in answer.stdout.splitlines())
    return {key.strip(): value.strip() for key, _, value in rows}


def test_jobs_run_as_an_ordinary_user_on_separate_hosts(cluster, home):
    (home / "who").write_text('echo "$(hostname) $(id -un) $PWD"')
    lines = cluster.run("srun", "--nodes=3", "sh", "who").stdout.splitlines()
    assert sorted(lines) == [f"{node} hpc {home}" for node in NODES]
    refusal = cluster.run("scontrol", "update", "PartitionName=batch", "State=DOWN", check=False)
    assert "Invalid user id" in refusal.stderr


def test_one_user_cannot_cancel_the_job_of_another(cluster):
    job = submit(cluster, "true", "--hold")
    assert "denied" in cluster.run("scancel", job, user="ops", check=False).stderr
    assert state(cluster, job) == "PENDING"


@pytest.mark.native
def test_the_kernel_kills_a_step_that_passes_its_memory(cluster):
    assert "Out Of Memory" in cluster.run("srun", "--mem=100", *USE_300_MB, check=False).stderr


def test_a_node_has_two_gpus(cluster):
    devices = cluster.run("srun", "--gres=gpu:h100:2", "printenv", "CUDA_VISIBLE_DEVICES")
    assert devices.stdout == "0,1\n"


def test_accounting_records_a_job(cluster):
    job = submit(cluster, "exit 3")
    sacct = ("sacct", "-nPX", "-j", job, "-o", "State,ExitCode,User")
    assert wait_for(lambda: cluster.run(*sacct).stdout == "FAILED|3:0|hpc\n")


def test_an_urgent_job_preempts_and_requeues(cluster):
    job = submit(cluster, "sleep 600", "--nodes=3", "--exclusive")
    wait_for(lambda: state(cluster, job) == "RUNNING")
    cluster.run("srun", "--partition=urgent", "true")
    assert "Restarts=1" in cluster.run("scontrol", "show", "job", job).stdout


def test_a_killed_node_fails_its_job_and_returns_when_booted(cluster, home):
    job = submit(cluster, "touch started; sleep 600", "--nodelist=n2", "--no-requeue")
    wait_for((home / "started").exists)
    cluster.kill("n2")
    wait_for(lambda: state(cluster, job) == "NODE_FAIL")
    cluster.boot("n2")
    assert cluster.run("srun", "--nodelist=n2", "hostname").stdout == "n2\n"


def test_a_cut_node_runs_on_without_a_network(cluster, home):
    connect = ("timeout", "2", "bash", "-c", ": </dev/tcp/slurmctld/6817")
    submit(cluster, "while sleep 0.1; do touch alive; done", "--nodelist=n3")
    wait_for((home / "alive").exists)
    cluster.cut("n3")
    (home / "alive").unlink()
    assert wait_for((home / "alive").exists)
    assert cluster.admin(*connect, host="n3", check=False).returncode != 0
    cluster.heal("n3")
    assert wait_for(lambda: cluster.admin(*connect, host="n3", check=False).returncode == 0)


def test_the_queue_survives_a_restart_of_the_controller(cluster):
    job = submit(cluster, "true", "--hold")
    cluster.stop_controller()
    assert cluster.admin("pgrep", "slurmctld", host="slurmctld", check=False).stdout == ""
    cluster.start_controller()
    assert state(cluster, job) == "PENDING"


def test_reset_undoes_a_test(cluster, home):
    submit(cluster, "touch started; sleep 600", "--nodes=3")
    wait_for((home / "started").exists)
    background = cluster.start("sleep", "600")
    cluster.run("crontab", "-", input="* * * * * true\n")
    cluster.admin("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=test")
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    cluster.kill("n1")
    cluster.cut("n2")
    cluster.stop_controller()

    cluster.reset()

    assert background.returncode == 128 + signal.SIGKILL
    assert cluster.run("crontab", "-l", check=False).stderr == "no crontab for hpc\n"
    assert cluster.run("squeue", "--noheader").stdout == ""
    assert sorted(cluster.run("srun", "--nodes=3", "hostname").stdout.split()) == list(NODES)


def test_a_killed_command_has_its_exit_code_although_nobody_reads_its_output(cluster):
    process = cluster.start("sleep", "600")
    process.stderr.close()
    process.kill()
    assert process.wait(timeout=30) == 128 + signal.SIGKILL


def test_a_signal_reaches_the_started_command(cluster):
    process = cluster.start("bash", "-c", "trap 'exit 7' TERM; echo ready; sleep 600 & wait")
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert process.wait(timeout=30) == 7


@pytest.mark.site(
    accounting=False,
    memory_limits=False,
    gpus=False,
    default_timers=True,
    conf=["MinJobAge=2", "SelectType=select/linear", "SelectTypeParameters=CR_Memory"],
)
def test_options_change_the_site(cluster):
    expected = {
        "GresTypes": "(null)",
        "SlurmdTimeout": "300 sec",
        "MinJobAge": "2 sec",
        "SelectType": "select/linear",
    }
    assert config(cluster).items() >= expected.items()
    assert "disabled" in cluster.run("sacct", check=False).stderr
    assert cluster.run("srun", "--mem=100", *USE_300_MB).returncode == 0


@pytest.mark.native
def test_a_second_cluster_is_separate_and_leaves_nothing_behind(cluster):
    job = submit(cluster, "true", "--hold")
    with Cluster() as other:
        assert other.run("squeue", "--noheader").stdout == ""
        submit(other, "touch started; sleep 600")
        wait_for((other.shared / "hpc/started").exists)
        cgroups = [Path(line) for line in (other.shared.parent / "cgroups").read_text().split()]
        assert cgroups
    # The kernel removes no cgroup that still holds a process.
    assert not any(path.exists() for path in [other.shared.parent, *cgroups])
    assert state(cluster, job) == "PENDING"
