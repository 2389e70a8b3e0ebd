"""Unedited trainers on two nodes lose at most one step to a fault, with default settings."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cluster.handle import wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_causes import preempt
from tests.cluster.test_trainers import SHELL

AGAIN = rule("non-zero-exit node-lost", "restart", 9)
KEYS = {"nodes": 2, "shell": SHELL, "env": {"OMP_NUM_THREADS": "1"}}
# Rank 1 dies while rank 0 is in a slow save, to which the clock has told both to go.
OWN_LOOP = """
import os, time, torch
from dunscaith.callbacks import should_save
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters())
class Slow:
    def __reduce__(self):
        return open("saving", "w").close() or time.sleep(8) or (set, ())
while not os.path.exists("last.pt"):
    model(torch.ones(1)).backward(), optimizer.step(), time.sleep(0.1)
    if should_save():
        while os.environ["RANK"] == "1":
            assert not os.path.exists("saving")
            time.sleep(0.1)
        torch.save([model.state_dict(), Slow()], "draft.pt"), os.rename("draft.pt", "last.pt")
        time.sleep(600)
"""

pytestmark = [pytest.mark.native, pytest.mark.site(conf=["SlurmdTimeout=300", "KillWait=30"])]


@pytest.fixture(autouse=True)
def script(home):
    shutil.copy(Path(__file__).with_name("troubled.py"), home)


def taken(home, attempt):
    """Return the steps that any rank has completed in an attempt."""
    lines = (line for path in home.glob("steps-*") for line in path.read_text().splitlines())
    return sorted({int(each[1]) for each in map(str.split, lines) if each[0] == str(attempt)})


def await_steps(job, attempt, count=5):
    wait_for(lambda: len(taken(job.me.home, attempt)) >= count or job.state.finished, "steps", 600)


def finish(job, attempts):
    """End the training, and check what each fault has cost and what `status` says of that."""
    home = job.me.home
    await_steps(job, attempts)
    (home / "finish").write_text(str(taken(home, attempts)[-1] + 30))
    status = job.await_end(300)
    for number, attempt in enumerate(status["attempts"][:-1], 1):
        assert 0 <= taken(home, number)[-1] + 1 - taken(home, number + 1)[0] <= 1
        assert attempt["stepsLost"] <= 1
    return status


def test_trainer_outlives_a_kill_and_a_hang_whose_node_is_left_out(me, home):
    job = me.submit(
        ["torchrun", "troubled.py", "Trainer"], AGAIN, resilience={"spareNodes": 1}, **KEYS
    )
    await_steps(job, 1)
    (home / "forward-0").write_text("kill")
    await_steps(job, 2)
    (home / "forward-1").write_text("hold-the-gil")
    status = finish(job, 3)
    assert story(status) == ["succeeded", *["non-zero-exit restart"] * 2, "none"]
    _, hung, last = status["attempts"]
    assert hung["detail"].endswith(f"the others waited for rank 1 on {hung['nodes'][1]}")
    assert hung["nodes"][1] not in last["nodes"]
    assert list((home / "out").iterdir()) == []


@pytest.mark.parametrize(("kind", "node"), [("Trainer", 0), ("Lightning", 1)])
def test_a_node_that_falls_silent_costs_no_step(me, home, cluster, kind, node):
    job = me.submit(["torchrun", "troubled.py", kind], AGAIN, resilience={"spareNodes": 1}, **KEYS)
    await_steps(job, 1)
    cluster.cut(job.state.attempt.claim.nodes[node])
    assert story(finish(job, 2)) == ["succeeded", "node-lost restart", "none"]
    assert list(home.rglob(".spare-*")) == []


def test_a_preemption_in_a_step_that_outlasts_the_grace_costs_only_that_step(me, home, cluster):
    keys = KEYS | {"slurm": {"partition": "spot"}}
    job = me.submit(["torchrun", "troubled.py", "Trainer"], rule("preempted", "resubmit"), **keys)
    await_steps(job, 1)
    (home / "forward-1").write_text("sleep 86400")
    wait_for((home / "befell").exists, "the long step")
    preempt(cluster)
    assert story(finish(job, 2)) == ["succeeded", "preempted resubmit", "none"]


def test_a_scripts_srun_waits_for_the_rescue_and_status_names_the_slow_rank(me, home):
    torchrun = "torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=$head:29500"
    job = me.submit_script(
        "#SBATCH --nodes=2",
        "head=$(scontrol show hostnames | head -n 1)",
        f"PACE='0.1 0.3' srun --kill-on-bad-exit=1 {torchrun} troubled.py Trainer",
        flags=("--retry", "non-zero-exit"),
        shell=SHELL | KEYS["env"],
    )
    await_steps(job, 1)
    assert wait_for(lambda: job.status()["slowRank"], "the slow rank", 300)["rank"] == 1
    assert "\nSlow:    rank 1 on n" in job.run("status").stdout
    (home / "save-0").write_text("sleep 8")
    (home / "forward-1").write_text("kill")
    assert story(finish(job, 2))[0] == "succeeded"
    history = json.loads((job.record.paths.ledger(1) / "history.json").read_text())
    assert history["betweenFaults"] > 6 * 3600


def test_long_pauses_of_a_healthy_run_are_no_hang(me, home):
    pauses = [
        ["callback", 4, [0], "sleep", 30],
        ["forward", 6, [0], "compute", 30],
        ["loader", 12, [1], "sleep", 30],
        ["evaluation", 16, [0, 1], "sleep", 30],
    ]
    (home / "pauses.json").write_text(json.dumps([pauses]))
    job = me.submit(
        ["torchrun", "troubled.py", "Trainer", "1"], rule("non-zero-exit", "restart"), **KEYS
    )
    assert story(job.await_end(900)) == ["succeeded", "none"]


def test_a_loops_save_by_the_clock_may_finish_after_its_peer_has_died(me, home):
    (home / "own.py").write_text(OWN_LOOP)
    job = me.submit(["torchrun", "own.py"], resilience={"saveEvery": "2s"}, **KEYS)
    assert story(job.await_end(600))[0] == "failed"
    assert (home / "last.pt").exists()
