"""What people bring with them: their Python, their PYTHONPATH, their limits and their MPI."""

import json
import sysconfig
import tomllib

import pytest

from tests.cluster.handle import PYTHON
from tests.cluster.installation import CHECKOUT, run_here
from tests.cluster.researcher import rule, story, trainer

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
CLAIMED = [each.rpartition(" ")[2] for each in PROJECT["classifiers"] if "Python :: 3." in each]
SUM = "from mpi4py.MPI import COMM_WORLD as w; print(w.rank, w.size, w.allreduce(w.rank + 1))"


@pytest.mark.native
@pytest.mark.parametrize("version", [CLAIMED[0], CLAIMED[-1]])
def test_conda_forges_oldest_and_newest_python_that_we_claim(me, cluster, home, tools, version):
    assert PROJECT["requires-python"] == f">={CLAIMED[0]}"
    run_here(tools / f"python-{version}/bin/python", "-m", "venv", home / "venv")
    run_here(home / "venv/bin/python", "-m", "pip", "install", "--quiet", CHECKOUT)
    shell = {"PATH": f"{home}/venv/bin:/usr/bin:/bin"}
    command = ["python", "trainer.py", "crash:1", "crash:2", "done"]
    job = me.submit(command, rule("non-zero-exit node-lost", "resubmit"), nodes=2, shell=shell)
    assert story(job.await_end()) == ["succeeded", *["non-zero-exit resubmit"] * 2, "none"]
    assert "Warning" not in job.record.paths.attempt(1).batch_log.read_text()
    for argv in (("status", job.id), ("list",), ("report",), ("reconcile", "--cron")):
        assert me.run(*argv, env=shell).stderr == ""
    assert f"with Python {version}." in me.run("doctor", "--probe", env=shell).stdout


@pytest.mark.native
@pytest.mark.parametrize("setup", [[], ["true"]], ids=["plain", "after a setup"])
def test_an_mpi_program_finds_its_peers(me, tools, setup):
    command = [str(tools / f"python-{CLAIMED[0]}/bin/python"), "-c", SUM]
    keys = {"slurm": {"srunArgs": ["--mpi=pmi2"]}, "launch": {"setup": setup}}
    job = me.submit(command, nodes=2, procsPerNode=2, **keys)
    assert story(job.await_end()) == ["succeeded", "none"]
    assert job.run("logs").stdout.splitlines() == [f"{rank} 4 10" for rank in range(4)]


def test_pythonpath_is_for_the_command_alone(me, cluster):
    strays = me.directory("strays")
    for name in ("pydantic", "random", "click", "typing", "json"):
        (strays / f"{name}.py").write_text(f"raise ImportError('a stray {name}')\n")
    shell = {"PYTHONPATH": strays}
    command = ["sh", "-c", 'echo "$PYTHONPATH"; [ "$DISPATCH_ATTEMPT" = 2 ]']
    job = me.submit(command, rule("non-zero-exit", "resubmit"), shell=shell)
    assert story(job.await_end()) == ["succeeded", "non-zero-exit resubmit", "none"]
    assert job.run("logs", env=shell).stdout == f"{strays}\n"
    me.run("cron", "install", env=shell)
    kept = cluster.run("crontab", "-l").stdout + job.record.paths.connection.read_text()
    assert "PYTHONPATH" not in kept


@pytest.mark.native
def test_an_installation_that_only_pythonpath_finds_is_still_found(me, cluster, home):
    run_here(PYTHON, "-m", "venv", "--without-pip", home / "bare")
    me.write(trainer("crash:1", "done"), [rule("non-zero-exit", "resubmit")])
    shell = {"PYTHONPATH": f"{home}/mine:{sysconfig.get_path('purelib')}"}
    argv = (home / "bare/bin/python", "-m", "dunscaith", "submit", "job.json", "--wait", "--json")
    status = json.loads(cluster.run(*argv, env=shell).stdout)
    assert story(status) == ["succeeded", "non-zero-exit resubmit", "none"]


def limits_of_two_attempts(me):
    """The second is queued by a pass that has other limits."""
    me.configure("submitFromCompute: false")
    me.watch()
    script = 'echo "$(umask) $(ulimit -Ss) $(ulimit -Sn)"; [ "$DISPATCH_ATTEMPT" = 2 ]'
    me.write(["bash", "-c", script], [rule("non-zero-exit", "resubmit")])
    submit = "umask 027; ulimit -Ss 20000; ulimit -Sn 900; dunscaith submit job.json"
    job = me.job(me.cluster.run("bash", "-ec", submit).stdout)
    me.await_empty_queue()
    me.cluster.run("bash", "-ec", "umask 002; ulimit -s 4000; ulimit -n 500; dunscaith reconcile")
    job.await_state("succeeded")
    logs = (job.record.paths.attempt(number).logs.glob("*.log") for number in (1, 2))
    return [next(each).read_text().split() for each in logs]


def test_every_attempt_has_the_submitters_limits_and_umask(me):
    assert limits_of_two_attempts(me) == [["0027", "20000", "900"]] * 2


@pytest.mark.site(conf=["PropagateResourceLimitsExcept=NOFILE"])
def test_a_limit_that_the_site_keeps_for_itself_stays_the_nodes(me):
    first, second = limits_of_two_attempts(me)
    assert (first[:2], second) == (["0027", "20000"], first)
    assert first[2] != "900"
