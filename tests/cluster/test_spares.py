"""A spare never makes a loss worse: whichever nodes go, and whenever, the job is carried on.

No test here makes a pass for the job, unless that is its subject.
"""

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story, trainer

SPARE = {"spareNodes": 1, "nodeTimeout": "6s"}
RESTARTS = rule("node-lost non-zero-exit", "restart", 9)


def squeue(job, field):
    return job.me.cluster.run("squeue", "-hj", job.slurm_id, f"-o{field}").stdout.strip()


def await_sentinels(job, count):
    def started():
        steps = job.me.cluster.run("scontrol", "-o", "show", "step", job.slurm_id, check=False)
        return any("Name=sentinel" in each for each in steps.stdout.splitlines())

    wait_for(started, "the sentinels' step")
    for node in job.me.cluster.run(
        "scontrol", "show", "hostnames", squeue(job, "%N")
    ).stdout.split():
        wait_for(lambda node=node: sentinel_shells(job, node), f"a sentinel on {node}")
        count -= 1
    assert count == 0


def sentinel_shells(job, node):
    found = job.me.cluster.run("pgrep", "-f", "^[^ ]*bash -c trap", host=node, check=False)
    return found.stdout.split()


def hold_up_supervisors(me):
    """Give the jobs a Python under which no supervisor starts before the word `go`."""
    (python := me.home / "python").write_text(
        "#!/bin/bash\n"
        f'until [[ " $* " != *" supervise "* || -e {me.journal}/go ]]; do sleep 0.2; done\n'
        f'exec {PYTHON} "$@"\n'
    )
    python.chmod(0o755)
    me.configure(python=str(python))


def test_the_first_node_is_lost_during_the_preparation(me, cluster):
    lines = ["touch journal/at.$(hostname)", "until [ -e journal/go ]; do sleep 0.2; done"]
    job = me.submit(trainer("done"), RESTARTS, resilience=SPARE, launch={"prepareNode": lines})
    wait_for(lambda: len([*me.journal.glob("at.*")]) == 2, "the preparation")
    cluster.kill(job.state.attempt.claim.supervisor_node)
    wait_for(lambda: job.state.attempts[0].end, "another node to act")
    me.tell("go")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost resubmit", "none"]
    me.await_empty_queue()


def test_the_first_node_is_lost_during_a_back_off(me, cluster):
    line = "((DISPATCH_ATTEMPT > 3))"
    job = me.submit(["bash", "-c", line], RESTARTS, resilience=SPARE)
    wait_for(lambda: job.state.attempt.number == 4, "a back-off of four seconds")
    claim = job.state.attempts[0].claim
    cluster.kill(claim.supervisor_node)
    is_in_time = job.state.attempt.claim is None
    status = job.await_end()
    assert status["state"] == "succeeded"
    if is_in_time:
        assert "was lost before the attempt started" in status["attempts"][2]["note"]
        assert status["budgets"][0]["left"] == 6
    me.await_empty_queue()


@pytest.mark.parametrize("who", ["a sentinel", "wait"])
def test_the_first_node_is_lost_before_the_claim(me, cluster, who):
    hold_up_supervisors(me)
    job = me.submit(trainer("done", "done"), RESTARTS, resilience=SPARE)
    wait_for(lambda: squeue(job, "%T") == "RUNNING", "the allocation")
    await_sentinels(job, 2)
    first = squeue(job, "%B")
    [spare] = {*cluster.run("scontrol", "show", "hostnames", squeue(job, "%N")).stdout.split()} - {
        first
    }
    cluster.kill(first)
    me.tell("go")
    if who == "wait":  # as if the node had gone before it could start them
        cluster.run("kill", "-KILL", *sentinel_shells(job, spare), host=spare)
        job.run("wait")
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost resubmit", "none"]
    assert f"{first}, which ran the supervisor" in status["attempts"][0]["detail"]
    me.await_empty_queue()


def test_any_node_acts_when_the_supervisor_and_all_its_heirs_are_lost(me, cluster):
    """The only task is the only heir, so this is a chassis in small."""
    job = me.submit(trainer("deaf", "done"), RESTARTS, resilience=SPARE | {"spareNodes": 2})
    [place] = job.await_training()
    await_sentinels(job, 3)
    cluster.kill(job.state.attempt.claim.supervisor_node)
    cluster.kill(place["node"])
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert len(set(slurm_ids(status))) == 1
    me.await_empty_queue()


@pytest.mark.site(conf=["SlurmdTimeout=300"])
def test_a_spare_that_died_with_the_first_node_is_passed_over(me, cluster):
    job = me.submit(trainer("deaf", "done"), RESTARTS, nodes=2, resilience=SPARE)
    job.await_training()
    claim = job.state.attempt.claim
    [spare] = {"n1", "n2", "n3"} - {*claim.nodes}
    cluster.kill(spare)
    cluster.kill(claim.supervisor_node)
    wait_for(lambda: job.state.attempt.number == 2 and job.state.attempt.via == "resubmit")
    status = job.status()
    assert story(status)[1:] == ["node-lost resubmit", "none"]
    assert "too few good nodes" in status["attempts"][0]["note"]
    assert status["budgets"][0]["left"] == 8


@pytest.mark.site(conf=["SlurmdTimeout=300"])
def test_a_restart_takes_the_spare_that_is_alive(me, cluster):
    resilience = SPARE | {"spareNodes": 2}
    job = me.submit(trainer("deaf", "done"), RESTARTS, resilience=resilience)
    [place] = job.await_training()
    first = job.state.attempt.claim.supervisor_node
    [spare] = {"n1", "n2", "n3"} - {first, place["node"]}
    cluster.kill(spare)
    cluster.kill(place["node"])
    status = job.await_end()
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert job.state.attempt.claim.nodes == (first,)


@pytest.mark.native  # later releases of Slurm start with this only if they have cgroups
@pytest.mark.site(conf=["SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"])
def test_a_restart_is_unenforced_where_the_first_node_manages_the_steps(me):
    me.write(trainer("done"), [RESTARTS], resilience=SPARE)
    answer = me.run("submit", "job.json", check=False)
    assert answer.returncode
    assert "unenforced" in answer.stderr
    assert "enable_stepmgr" in answer.stderr
    assert not me.queue()
