"""Functions on Slurm. What does not depend on Slurm is in tests/functions."""

import pytest

from tests.cluster.handle import PYTHON
from tests.manual.pages import FUNCTIONS, blocks

pytestmark = pytest.mark.native


def run(cluster, home, text, *argv, **options):
    (home / "program.py").write_text(text)
    return cluster.run(PYTHON, "program.py", *argv, timeout=300, **options)


def test_the_page_runs_as_written_and_prune_removes_the_pickles(me, cluster, home):
    first, later = (run(cluster, home, each.text) for each in blocks(FUNCTIONS, "python"))
    single, *mapped = first.stdout.splitlines()
    assert (single.partition(" ")[2], first.stderr) == (str({"lr": 0.1, "loss": 0.9**10}), "")
    assert mapped == [str({"lr": lr, "loss": (1 - lr) ** 100}) for lr in (0.01, 0.03)]
    assert later.stdout.startswith(f"[{', '.join(mapped)}]")

    me.await_empty_queue()
    me.run("reconcile")
    assert len(list(me.root.glob("jobs/*/private/returned-1.pickle"))) == 3
    me.run("prune", "--older-than", "0s")
    assert [*me.root.rglob("*.pickle"), *me.root.rglob("function.zip")] == []


RANKS = """
import os, dunscaith

class Diverged(Exception):
    pass

def train():
    import torch
    torch.distributed.init_process_group("gloo")
    rank, model = torch.distributed.get_rank(), torch.nn.Linear(1, 1)
    torch.distributed.barrier()
    if rank == 1 and os.environ["DISPATCH_ATTEMPT"] == "1":
        raise Diverged("in rank 1")
    torch.distributed.all_reduce(total := torch.tensor(rank + 1))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.step()
    torch.distributed.destroy_process_group()
    return rank, int(total)

executor = dunscaith.Executor({"nodes": 2}, set={"extensions.launch.launcher": "torchrun"})
try:
    (future := executor.submit(train)).result()
except Diverged as error:
    print(error, "rank 1 on n2" in str(error.__cause__))
dunscaith.resubmit(future)
print(dunscaith.future(future.id).result(), dunscaith.status(future).step)
"""


def test_ranks_give_the_first_exception_or_rank_0s_value_and_have_the_hooks(me, cluster, home):
    assert run(cluster, home, RANKS).stdout.splitlines() == ["in rank 1 True", "(0, 3) 3"]


QUEUED = """
import os, pathlib, subprocess, threading, time, dunscaith
from dunscaith.functions import poller

def slurm(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.split()

def asked():
    return len(pathlib.Path("asked").read_text())

def counting(*arguments, make_pass=poller.reconcile_all_related):
    before, results = asked(), make_pass(*arguments)
    if is_counting.is_set():
        counts.append(asked() - before)
    return results

counts, is_counting, poller.reconcile_all_related = [], threading.Event(), counting
small = dunscaith.Executor(set={"extensions.slurm.memory": "200M"})
error = small.submit(lambda: len(b"x" * 10**9)).exception()
print(type(error).__name__, error.cause)

late = dunscaith.Executor(set={"extensions.slurm.sbatchArgs": ["--begin=now+1hour"]})
futures = [late.submit(os.mkdir, "ran") for _ in range(4)]
is_counting.set()
while len(counts) < 2:
    time.sleep(0.1)
print(counts[1], [each.running() for each in futures].count(True))

slurm("scancel", dunscaith.status(futures[0]).attempts[0].scheduler_id)
print(futures[0].exception().cause, futures[1].cancel())
late.shutdown(cancel_futures=True)
print([each.cancelled() for each in futures])
"""


def test_queued_futures_share_one_query_and_leave_the_queue_when_cancelled(me, cluster, home):
    shell = me.wrap("squeue", '[[ $HOSTNAME != login ]] || printf . >>$home/asked; exec $real "$@"')
    cluster.run("touch", "asked")
    assert run(cluster, home, QUEUED, env=shell).stdout.splitlines() == [
        "JobFailedError out-of-memory",
        "1 0",
        "cancelled True",
        "[False, True, True, True]",
    ]
    me.await_empty_queue()
    assert not (home / "ran").exists()
