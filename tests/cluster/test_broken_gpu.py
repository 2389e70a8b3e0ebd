"""A broken GPU is met once. A stand-in prints CUDA's error on n1, which Slurm gives out first."""

import json

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, slurm_ids, story
from tests.manual.pages import DOCS, blocks

STAND_IN = """
import os, socket, sys, time
if socket.gethostname() == "n1":
    while os.path.exists("journal/wait"):
        time.sleep(0.1)
    with open("journal/met", "a") as file:
        file.write("n1\\n")
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
"""
COMMAND = [PYTHON, "gpu.py"]
RESTART = rule("non-zero-exit", "restart")


@pytest.fixture(autouse=True)
def stand_in(me, home):
    (home / "gpu.py").write_text(STAND_IN)


def times_met(me):
    return len((me.journal / "met").read_text().split())


def nodes_check(me):
    checks = json.loads(me.run("doctor", "--json", check=False).stdout)
    return next(each for each in checks if each["name"] == "nodes")


def test_two_jobs_meet_it_once_until_it_is_cleared(me):
    first = me.submit(COMMAND, RESTART).await_end()
    assert story(first) == ["succeeded", "non-zero-exit resubmit", "none"]
    second = me.submit(COMMAND, RESTART, nodes=2).await_end()
    assert (story(second), times_met(me)) == (["succeeded", "none"], 1)
    assert second["leftOut"][0].startswith(f"n1, where job {first['id']} met uncorrectable ECC")
    detail = nodes_check(me)["detail"]
    assert detail.startswith("n1 of cluster test")
    assert (
        f"in job {slurm_ids(first)[0]}, logged in {first['attempts'][0]['failure']['log']}"
        in detail
    )
    me.run("doctor", "--clear", "n1")
    assert me.submit(["true"], nodes=2).await_end()["attempts"][0]["nodes"] == ["n1", "n2"]


def test_a_script_leaves_it_and_keeps_its_id(me):
    lines = ("#SBATCH --nodes=2", f"srun {' '.join(COMMAND)}")
    status = me.submit_script(*lines, flags=["--retry", "non-zero-exit:2"]).await_end()
    assert story(status) == ["succeeded", "non-zero-exit requeue", "none"]
    assert (len({*slurm_ids(status)}), times_met(me)) == (1, 1)
    assert story(me.submit_script(*lines).await_end()) == ["succeeded", "none"]


def test_a_job_that_was_waiting_for_the_node_does_not_get_it(me, cluster):
    me.tell("wait")
    alone = {"exclusive": True}
    first = me.submit(COMMAND, slurm=alone)
    first.await_state("running")
    blocker = cluster.run("sbatch", "--parsable", "-N2", "--exclusive", "--wrap=sleep 600").stdout
    wait_for(lambda: me.queue("%T") == ["RUNNING"] * 2)
    second = me.submit(COMMAND, slurm=alone)
    (me.journal / "wait").unlink()
    assert first.await_end()["remedy"] == f"dunscaith resubmit {first.id}"
    wait_for(lambda: first.slurm_id not in me.queue())
    cluster.run("scancel", blocker.strip())
    assert (story(second.await_end()), times_met(me)) == (["succeeded", "none"], 1)


def test_a_spare_takes_its_place_in_this_job_and_the_next(me):
    keys = {"nodes": 2, "resilience": {"spareNodes": 1}}
    first = me.submit(COMMAND, RESTART, **keys).await_end()
    assert story(first) == ["succeeded", "non-zero-exit restart", "none"]
    assert (story(me.submit(COMMAND, **keys).await_end()), times_met(me)) == (
        ["succeeded", "none"],
        1,
    )


def test_a_job_that_needs_the_node_gets_it(me, cluster):
    me.submit(COMMAND).await_end()
    cluster.admin(
        *("scontrol", "create", "reservation", "ReservationName=mine", "Users=hpc", "Nodes=n1"),
        *("StartTime=now", "Duration=10", "Flags=IGNORE_JOBS"),
    )
    try:
        reserved = me.submit(["true"], slurm={"reservation": "mine"}).await_end()
        me.await_empty_queue()
    finally:
        cluster.admin("scontrol", "delete", "ReservationName=mine")
    jobs = [me.submit(["true"], nodes=3), me.submit_script("#SBATCH --nodelist=n1", "true")]
    for status in (reserved, *(job.await_end() for job in jobs)):
        assert (status["state"], status["attempts"][0]["nodes"][0]) == ("succeeded", "n1")


def test_a_pending_job_takes_it_when_the_others_go_down(me, cluster):
    me.submit(COMMAND).await_end()
    job = me.submit(["true"], slurm={"sbatchArgs": ["--begin=now+1hour"]})
    assert me.queue("%x") == ["n1"]
    cluster.admin("scontrol", "update", "NodeName=n[2-3]", "State=DRAIN", "Reason=test")
    me.run("reconcile")
    cluster.admin("scontrol", "update", f"JobId={job.slurm_id}", "StartTime=now")
    assert job.await_end()["attempts"][0]["nodes"] == ["n1"]


def test_a_health_check_that_meets_it_lists_the_node(me):
    job = me.submit(["true"], resilience={"healthCheck": COMMAND})
    assert story(job.await_end()) == ["failed", "launch-failed"]
    assert nodes_check(me)["detail"].startswith("n1 of cluster test")


@pytest.mark.native
def test_the_manuals_health_check_fails_where_cuda_cannot_start(me):
    [page] = blocks(DOCS / "tasks/bad-nodes.md", "yaml")
    (me.home / "job.yaml").write_text(page.text.replace("budget: 5", "budget: 1"))
    status = me.job(me.run("submit", "job.yaml").stdout).await_end()
    assert status["attempts"][0]["cause"] == "launch-failed"
    assert "CUDA" in status["attempts"][0]["detail"] or "NVIDIA" in status["attempts"][0]["detail"]


RANKS = """
import os, socket, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if socket.gethostname() == "n1" and os.environ["LOCAL_RANK"] == "1":
    import gpu
dist.barrier()
"""


@pytest.mark.native
@pytest.mark.parametrize("is_script", [False, True], ids=["job file", "script"])
def test_a_rank_is_told_from_its_siblings_under_torchrun(me, home, is_script):
    (home / "ranks.py").write_text(RANKS)
    if is_script:
        line = "srun torchrun --standalone --nproc-per-node=2 ranks.py"
        job = me.submit_script(line, flags=["--retry", "non-zero-exit:1"])
    else:
        job = me.submit(["torchrun", "ranks.py"], RESTART, procsPerNode=2)
    status = job.await_end(240)
    assert (status["state"], times_met(me)) == ("succeeded", 1)
    assert status["attempts"][0]["detail"].startswith("rank 1 on n1 exited with code 1: uncorr")


@pytest.mark.site(profile="no-sbatch")
def test_where_no_node_may_submit_the_requeued_job_leaves_it_out(me):
    status = me.submit(COMMAND, RESTART).await_end()
    assert (story(status), times_met(me)) == (["succeeded", "non-zero-exit requeue", "none"], 1)
