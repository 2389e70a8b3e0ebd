"""A sweep's status groups its failures."""

import json
from datetime import UTC, datetime

import pytest

import dunscaith
from dunscaith.policy.evidence import Failure
from tests.records.making import HOSTILE

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU {} has a total capacity"
)
TORCHRUN = """
[rank1]: RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:5412
E0101 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) local_rank: 0
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
srun: error: n1: task 0: Exited with exit code 1
"""
# The ends of two members' logs, and whether they are one failure.
PAIRS = {
    "sizes": (OOM.format("20.00 MiB", 0), OOM.format("1.50 GiB", 3), True),
    "paths": ("OSError: no file '/a/b.pt'", "OSError: no file 'runs/c/d.pt'", True),
    "ranks and nodes": ("[rank0]: ValueError: on alder", "[rank12]: ValueError: on birch", True),
    "shapes": ("RuntimeError: size [8, 3]", "RuntimeError: size [16, 3, -1]", True),
    "a launcher's report": (f"KeyError: 'a'{TORCHRUN}", "KeyError: 'a'\nwandb: Synced", True),
    "no exception": ("step 1\nloss is nan at step 2", "loss is 1e+30 at step 77", True),
    "other words": ("KeyError: 'lr'", "KeyError: 'seed'", False),
    "other types": ("KeyError: 3", "IndexError: 3", False),
    "an error that it survived": ("OSError: a\n" + "step\n" * 30 + "no data", "OSError: a", False),
}


def fail(bench, job, text, node="alder", code=1):
    (logs := bench.record(job).paths.attempt(1).logs).mkdir(parents=True)
    (logs / "task.log").write_text(f"{text}\n")
    failure = Failure(node=node, rank=0, exit_code=code, at=datetime.now(UTC), log="task.log")
    bench.end(job, "failed", failure=failure)


@pytest.mark.parametrize("name", PAIRS)
def test_which_errors_are_one(bench, name):
    *texts, are_alike = PAIRS[name]
    sweep = bench.submit("ab", limits={"maxRunning": 2})
    for job, text, node in zip(bench.members(sweep), texts, ("alder", "birch"), strict=True):
        fail(bench, job, text, node)
    members = [each.members for each in dunscaith.status(sweep).failures]
    assert members == ([(0, 1)] if are_alike else [(0,), (1,)])


def test_a_group_has_its_members_and_what_sets_them_apart(bench):
    grid = {"grid": {"data": ["d"], "x": [*"ab"], "seed": [1, 2, 3, 4]}, "maxRunning": 8}
    sweep = bench.submit("-", limits=grid, env={"A": "${data}${seed}"})
    first, second, third, fourth, *others = bench.members(sweep)
    bench.end(first)
    fail(bench, second, f"ValueError: {HOSTILE}".replace("\n", "").replace("\r", ""))
    fail(bench, third, "step 7", code=139)
    bench.end(fourth, "escalated")
    for size, job in enumerate(others):
        fail(bench, job, OOM.format(f"{size} GiB", size))

    groups = json.loads(bench.command("status", sweep, "--json").stdout)["failures"]
    assert groups[0] == {
        "cause": "non-zero-exit",
        "error": OOM.format("0 GiB", 0),
        "count": 4,
        "members": [4, 5, 6, 7],
        "params": {"x": "b"},
        "log": f"{bench.record(others[0]).paths.attempt(1).logs}/task.log",
    }
    assert [each["error"] for each in groups[2:]] == ["exit code 139", "why"]
    shown = bench.command("status", sweep).stdout
    assert "Failed:  4 members (4-7), all with x=b: non-zero-exit\n  | torch.OutOf" in shown
    assert "Failed:  member 1: non-zero-exit\n  | ValueError: " in shown
    assert shown.replace("\n", "").isprintable()

    dunscaith.resubmit(sweep, failed=True)
    assert dunscaith.status(sweep).failures == ()
