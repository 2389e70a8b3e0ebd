"""The launch and the signals through the real torchrun. Only these tests need torch."""

import shutil
from pathlib import Path

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_causes import preempt

EXAMPLE = Path(__file__).parents[2] / "examples/ddp"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_the_example_trains_through_a_preemption_and_the_loss_of_each_node(me, cluster, home):
    """With no cron and no flag."""
    shutil.copy(EXAMPLE / "train.py", home)
    job = me.submit(
        ["torchrun", "train.py", "--steps=1000", "--step-seconds=0.2"],
        rule("preempted node-lost", "resubmit", 3),
        rule("time-limit", "hold"),
        nodes=2,
        gpusPerNode=1,
        env=ONE_THREAD,
        checkpoint=str(home / "saves"),
    )

    def await_steps(attempt):
        logs = job.record.paths.attempt(attempt).logs
        trains = lambda: any("loss" in log.read_text() for log in logs.glob("*.rank-0.log"))  # noqa: E731
        wait_for(trains, f"attempt {attempt} to train", 180)
        return job.state.attempt.claim.nodes

    await_steps(1)
    preempt(cluster)
    for attempt, index in ((2, 1), (3, 0)):
        node = await_steps(attempt)[index]
        cluster.kill(node)
        wait_for(lambda: job.state.attempts[attempt - 1].end)  # noqa: B023
        cluster.boot(node)
    await_steps(4)
    lost = ["node-lost resubmit"] * 2
    assert story(job.status()) == ["running", "preempted resubmit", *lost, "none"]
    assert "resuming after step" in job.run("logs", "--attempt", 2, "--rank", 1).stdout


def test_two_jobs_of_four_workers_share_their_nodes(me, home):
    shutil.copy(EXAMPLE / "train.py", home)
    command = ["torchrun", "train.py", "--steps=2"]
    keys = {"nodes": 2, "procsPerNode": 2, "env": ONE_THREAD, "slurm": {"exclude": "n3"}}
    for job in [me.submit(command, **keys) for _ in range(2)]:
        assert story(job.await_end(300)) == ["succeeded", "none"]
        assert job.run("logs").stdout.count("starting, one of 4") == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"command": ["torchrun", "--rdzv-backend=c10d", "trainer.py", "crash:7@3"]},
        {
            "command": [PYTHON, "trainer.py", "crash:7@3"],
            "launch": {"launcher": "torchrun"},
        },
    ],
    ids=["c10d", "launcher"],
)
def test_the_first_failure_is_the_workers_own(me, keys):
    status = me.submit(**keys, nodes=2, procsPerNode=2).await_end()
    [attempt] = status["attempts"]
    assert (status["cause"], attempt["exitCode"]) == ("non-zero-exit", 7)
    assert attempt["failure"]["rank"] == 3
    assert attempt["failure"]["lastLines"][-1] == "the loss is not a number"


def test_a_script_that_calls_torchrun_is_wired_too(me):
    script = "torchrun trainer.py crash:7@1; exit $?"
    status = me.submit(["bash", "-c", script], nodes=2).await_end()
    [attempt] = status["attempts"]
    assert (attempt["exitCode"], attempt["failure"]["rank"]) == (7, 1)


def test_a_save_longer_than_torchruns_patience_on_a_signal_that_it_does_not_know(me, cluster):
    job = me.submit(
        ["torchrun", "trainer.py", "save:35", "done"],
        rule("time-limit", "resubmit"),
        nodes=2,
        procsPerNode=2,
        timeLimit="2m",
        resilience={"stopSignal": "SIGUSR1", "grace": "80s"},
    )
    assert story(job.await_end(240)) == ["succeeded", "time-limit resubmit", "none"]
    assert [[name for name, _ in each] for each in job.marks(1, "signals")] == [["SIGUSR1"]] * 4
    assert len(job.marks(1, "saved")) == 4


@pytest.mark.native
def test_a_worker_that_the_kernel_kills_is_out_of_memory(me):
    job = me.submit(["torchrun", "trainer.py", "eat"], slurm={"memory": "450M"})
    assert story(job.await_end()) == ["failed", "out-of-memory"]
