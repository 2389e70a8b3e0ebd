"""`list`, on records that no scheduler made."""

import os
import pty
import subprocess
import sys

import pytest

from dunscaith.cli.text import width
from dunscaith.records import events as e
from tests.records.making import SUCCESS, ago, lived


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "failed escalated running recovered"),
        ("--state failed --state running", "failed running"),
        ("--name fit-*", "running recovered"),
        ("--cause node-lost", "escalated"),
        ("--since 6d", "failed recovered"),
        ("--older-than 48h --name fit-a", "recovered"),
    ],
)
def test_list_puts_attention_first_and_filters(listed, flags, expected):
    assert listed(*flags.split()) == expected.split()


@pytest.mark.parametrize("cache", ["absent", "damaged", "stale"])
def test_the_summary_is_only_a_cache(run, jobs, cache):
    record = jobs["escalated"]
    old = record.paths.summary.read_text()
    record.commit(e.Cancelled())
    expected = run("list", "--json", "--state", "cancelled").stdout
    record.paths.summary.unlink()
    if cache != "absent":
        record.paths.summary.write_text(old if cache == "stale" else old[:20])
    assert record.id in expected
    assert run("list", "--json", "--state", "cancelled").stdout == expected


@pytest.mark.parametrize("command", ["list", "report", "list --root root --root other"])
def test_a_table_fits_80_columns_and_is_plain_in_a_pipe(run, jobs, tmp_path, command):
    lived(tmp_path / "other", SUCCESS, start=ago(400), name="訓" * 40)
    lines = run(*command.split()).stdout.splitlines()
    assert len(lines) > len(jobs)
    assert all(line.isprintable() and width(line) <= 80 for line in lines)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_watch_redraws_a_terminal_in_colour_unless_told_not_to(
    jobs, environment, no_color, coloured
):
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-m", "dunscaith", "list", "--watch", "--every", "2s"]
    with subprocess.Popen(argv, stdout=theirs, env=environment | {"NO_COLOR": no_color}) as process:
        os.close(theirs)
        screen = b""
        while screen.count(b"Ctrl-C") < 2:
            screen += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert (b"\x1b[31mescalated" in screen) == coloured
    assert screen.count(b"\x1b[2J") == 2


def test_a_root_that_cannot_be_read_stops_no_other(run, jobs):
    answer = run("list", "--root", "absent", "--root", "root")
    assert (answer.returncode, len(answer.stdout.splitlines())) == (1, 1 + len(jobs) + 2)
    assert "absent is not a record root" in answer.stderr
    assert run("status", "eval", "--root", "absent", "--root", "root").returncode == 2


def test_damage_that_a_pass_has_met_is_listed_first_and_is_a_metric(run, jobs, listed):
    jobs["running"].paths.event(2).write_text("junk")
    run("reconcile")
    assert listed()[0] == "running"
    assert listed("--state", "damaged") == ["running"]
    answer = run("report", "--prometheus")
    assert (answer.returncode, "dunscaith_unreadable 1\n" in answer.stdout) == (0, True)
