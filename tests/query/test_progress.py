"""What `status` says of how a job is going and of what would mend it, with no real scheduler."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest

from dunscaith.adapter import Phase
from tests.records.making import RUNNING, ago, lived


@pytest.fixture
def status(run, scheduler):
    return lambda record: json.loads(run("status", record.id, "--json").stdout)


def running(root, scheduler, *logs, **keys):
    """Make a running job, and write its `logs` in the order given."""
    record = lived(root, RUNNING, start=ago(1), **keys)
    scheduler.show(record, Phase.RUNNING, end=datetime.now(UTC) + timedelta(hours=2))
    (directory := record.paths.attempt(1).logs).mkdir(parents=True)
    for rank, text in enumerate(logs):
        (path := directory / f"n1.task-{rank}.log").write_bytes(text)
        os.utime(path, (at := ago(0.5).timestamp() + rank, at))
    return record


@pytest.mark.parametrize(
    ("logs", "line"),
    [
        ([], None),
        ([b"one\ntwo\n\n"], "two"),
        ([b"one\r\ntwo\r\n"], "two"),
        ([b"start\n\r 1%|# |\r 2%|##|"], " 2%|##|"),
        ([b"\r 2%|##|\r      \r"], " 2%|##|"),
        ([b"\n\r\x1b[32m 2%|##|\x1b[0m\x1b[A\n\x1b[A"], " 2%|##|"),
        ([b"older\n", b"newer\n"], "newer"),
        ([b"only\n", b""], "only"),
        ([b"\xff\n"], "\ufffd"),
    ],
)
def test_the_last_line(root, scheduler, status, logs, line):
    assert status(running(root, scheduler, *logs))["lastLine"] == line


def test_a_last_line_cannot_steer_the_terminal(root, scheduler, run):
    record = running(root, scheduler, b"\x1b]0;title\x07loss 3\n")
    assert "  | \\x1b]0;title\\x07loss 3\n" in run("status", record.id).stdout


@pytest.mark.parametrize(("ttl", "hours"), [(None, 2), ("25h", 1)])
def test_the_time_left_is_to_the_limit_or_the_ttl(root, scheduler, status, ttl, hours):
    left = status(running(root, scheduler, ttl=ttl))["secondsLeft"]
    assert left == pytest.approx(hours * 3600, abs=120)


def test_nothing_is_said_of_a_checkpoint_until_there_is_one(root, scheduler, status, tmp_path):
    (saves := tmp_path / "saves").mkdir()
    record = running(root, scheduler, checkpoint=str(saves))
    assert status(record)["secondsSinceCheckpoint"] is None
    (saves / "weights").touch()
    assert 0 <= status(record)["secondsSinceCheckpoint"] < 120


MEMORY = "--set extensions.slurm.memory="
GROWING = {"memory": 1024, "resilience": {"growMemory": {"factor": 2, "max": 2048}}}
AGAIN = {"rules": [{"on": ["time-limit"], "action": "resubmit", "budget": 1}]}


@pytest.mark.parametrize(
    ("cause", "keys", "flags"),
    [
        ("out-of-memory", {"memory": 1536}, f"{MEMORY}3G"),
        ("out-of-memory", {}, f"{MEMORY}all"),
        ("out-of-memory", GROWING, f"{MEMORY}2G --set extensions.resilience.growMemory.max=4G"),
        ("out-of-memory", {"options": {"sbatchArgs": ["--mem=0"]}}, None),
        ("out-of-memory", {"options": {"sbatchArgs": ["--mem-per-cpu=1G"]}}, None),
        ("time-limit", {"timeLimit": "90m"}, "--set timeLimit=3h"),
        ("time-limit", {"timeLimit": "20h"}, "--set timeLimit=24h"),
        ("time-limit", {"timeLimit": "24h"}, None),
        ("time-limit", {}, "--set timeLimit=1h"),
        ("time-limit", {"timeLimit": "24h", **AGAIN}, ""),
        ("preempted", {}, ""),
        ("node-lost", {}, ""),
        ("non-zero-exit", {}, None),
        ("launch-failed", {}, None),
    ],
)
def test_the_remedy(root, status, cause, keys, flags):
    record = lived(root, (0, 1790, cause, "failed"), start=ago(1), **keys)
    wanted = None if flags is None else f"dunscaith resubmit {record.id} {flags}".strip()
    assert status(record)["remedy"] == wanted
