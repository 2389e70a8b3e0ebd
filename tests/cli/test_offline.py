"""The commands on a machine with no Slurm."""

import json
import os
import pty
import subprocess
import sys

import pytest

from dunscaith.records import events as e
from tests.records.making import lived, opened

GOOD = "command: [python, fit.py]\nnodes: 1\n"


def test_check_needs_no_cluster_and_no_root(run, tmp_path):
    (tmp_path / "good.yaml").write_text(GOOD)
    (tmp_path / "bad.yaml").write_text(GOOD + "foo: 1\n")
    assert run("check", "good.yaml").returncode == 0
    answer = run("check", "good.yaml", "bad.yaml", "absent.yaml")
    assert answer.returncode == 2
    assert 'job file bad.yaml: line 3: /foo: unknown object member name "foo"' in answer.stderr
    assert "job file absent.yaml: " in answer.stderr
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("text", "code", "start"), [(GOOD, 3, "no cluster adapter: "), ("nodes: 0", 2, "job file ")]
)
def test_submit_runs_nothing_here(run, text, code, start):
    answer = run("submit", "-", input=text)
    assert (answer.returncode, answer.stdout) == (code, "")
    assert answer.stderr.startswith(start)


@pytest.mark.parametrize(
    "argv",
    [
        ("status", "nobody"),
        ("logs", "../../etc"),
        ("cancel", ""),
        ("wait", "x", "--timeout", "5"),
        ("submit", "-", "--again"),
        ("submit", "-", "--again", "--dry-run"),
        ("submit", "-", "--key", "", "--dry-run"),
        ("cancel",),
        ("cancel", "fit", "--state", "running"),
        ("wait", "--name", "mistyped"),
        ("submit", "-", "--accept-unenforced", "first"),
        ("cron", "install", "--every", "90s"),
        ("list", "--root", ""),
        ("list", "--root", "mistyped"),
        ("reconcile", "--root", "mistyped"),
        ("report", "--prometheus", "--root", "mistyped"),
    ],
    ids=" ".join,
)
def test_bad_input_exits_2(run, argv):
    answer = run(*argv, input=GOOD)
    assert (answer.returncode, answer.stdout) == (2, "")
    assert answer.stderr


@pytest.mark.parametrize("has_mount_point", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        *(f"{verb} --state running" for verb in ("cancel", "down", "hold", "release", "wait")),
        *("resubmit --name a", "cancel a"),
    ],
)
def test_a_command_that_finds_no_root_names_it_and_fails(run, root, command, has_mount_point):
    if has_mount_point:
        root.mkdir()
    answer = run(*command.split())
    assert (answer.returncode, str(root) in answer.stderr, [*root.glob("*")]) == (2, True, [])


def test_an_empty_root_is_quiet(run, root):
    assert json.loads(run("list", "--json").stdout) == []
    answer = run("reconcile")
    assert (answer.returncode, answer.stdout, answer.stderr) == (0, "", "")


def test_status_shows_the_record_and_its_age_when_slurm_is_out_of_reach(run, tmp_path):
    record = opened(tmp_path / "root", name="red\x1b[31m\u202e")
    answer = run("status", record.id)
    assert answer.returncode == 0
    assert "red\\x1b[31m\\u202e  pending" in answer.stdout
    assert "the record as of" in answer.stdout
    assert run("reconcile").returncode == 3


def test_a_name_means_its_newest_job_and_a_prefix_must_be_unique(run, tmp_path):
    records = [opened(tmp_path / "root") for _ in range(2)]
    assert json.loads(run("status", "fit", "--json").stdout)["id"] == max(r.id for r in records)
    assert "2 jobs" in run("status", records[0].id[:3]).stderr


@pytest.mark.parametrize(
    ("text", "lines", "tail"),
    [
        (b"a\nb\nc\n", 2, "b\nc\n"),
        (b"a\nb", 1, "b\n"),
        (b"a\n", 9, "a\n"),
        (b"a\n", 0, ""),
        (b"x" * 70_000 + b"\n" + b"y" * 70_000 + b"\n", 1, "y" * 70_000 + "\n"),
    ],
    ids=["two", "unended", "more than all", "none", "long"],
)
def test_the_tail_of_a_log(run, tmp_path, text, lines, tail):
    record = opened(tmp_path / "root")
    record.append(e.Cancelled())
    record.paths.attempt(1).logs.mkdir(parents=True)
    (record.paths.attempt(1).logs / "n1.task-0.log").write_bytes(text)
    assert run("logs", record.id, "--tail", str(lines)).stdout == tail


@pytest.mark.parametrize(("flags", "is_told"), [((), True), (("--attempt=2",), False)])
def test_logs_tells_a_terminal_of_earlier_attempts(run, tmp_path, environment, flags, is_told):
    record = lived(tmp_path / "root", (1, 5, "preempted", "pending"), (1, 5, None, "succeeded"))
    record.paths.attempt(2).logs.mkdir(parents=True)
    (record.paths.attempt(2).logs / "n1.task-0.log").write_text("second\n")
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-m", "dunscaith", "logs", record.id, *flags]
    subprocess.run(argv, stdout=theirs, stderr=theirs, env=environment, check=True)
    os.close(theirs)
    with open(ours, "rb") as screen:
        assert screen.readline().startswith(b"--- attempt 2; --attempt all") == is_told
    assert run("logs", record.id, *flags).stderr == ""
