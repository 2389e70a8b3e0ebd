"""The code that a supervisor gives its shims, and the shims that it starts."""

import json
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dunscaith.node.protocol import Order
from dunscaith.supervisor import node_code
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from tests.node.standing_in import LOOPBACK, WAIT_TIMEOUT, StillMachine, shim_config
from tests.records.making import contents, opened

pytestmark = pytest.mark.timeout(120)

PLACE = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURMD_NODENAME": "n1"}


def supervised(directory, shim, script, master=LOOPBACK):
    """Runs a real shim, and returns its exit code and the report that its supervisor heard."""
    heartbeat, path = Heartbeat(StillMachine(), 1, 20), directory / "config.json"
    config = shim_config(directory, secret=heartbeat.secret)
    config["command"], config["supervisor"]["port"] = ["/bin/sh", "-c", script], heartbeat.port
    path.write_text(json.dumps(config))
    # With -B it leaves nothing in the checkout.
    argv = [sys.executable, "-I", "-S", "-B", "-Xutf8", shim, path]
    with heartbeat.socket, subprocess.Popen(argv, env=PLACE, stderr=subprocess.PIPE) as process:
        try:
            while not heartbeat.reports:
                heard, _, _ = select.select(
                    [heartbeat.socket, process.stderr], [], [], WAIT_TIMEOUT
                )
                assert heard == [heartbeat.socket], heard and process.stderr.read1().decode()
                heartbeat.listen()
                if heartbeat.ready and not heartbeat.masters:
                    heartbeat.masters = [(master, 5000)]
                    heartbeat.give(Order.RUN)
                elif heartbeat.masters and master != LOOPBACK:  # the shim may refuse to run
                    heartbeat.give(Order.KILL)
            heartbeat.give(Order.LEAVE)
            return process.wait(), heartbeat.reports[0]
        finally:
            process.kill()


@pytest.fixture
def copied(root):
    return node_code.copy_code(opened(root))


@pytest.mark.parametrize("exit_code", [0, 3])
def test_a_shim_runs_without_site_packages(tmp_path, copied, exit_code):
    ended, report = supervised(tmp_path, copied.shim, f"echo $RANK $MASTER_PORT; exit {exit_code}")
    assert (ended, report.outcome) == (exit_code, "failed" if exit_code else "exited-zero")
    assert json.loads((tmp_path / "ends/task-0.json").read_text())["outcome"] == report.outcome
    assert (tmp_path / "logs/n1.task-0.log").read_text() == "0 5000\n"


@pytest.mark.parametrize("master", ["a\0b", "\ud800"], ids=["a NUL", "half a character"])
def test_a_shim_reports_though_its_master_cannot_be_put_in_a_variable(tmp_path, copied, master):
    _, report = supervised(tmp_path, copied.shim, "exit 3", master)
    assert report.outcome in ("not-started", "killed")


def test_the_zip_is_the_same_bytes_at_any_time(monkeypatch):
    first = node_code.read_code.__wrapped__()
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert node_code.read_code.__wrapped__() == first


def test_the_code_is_copied_once_into_the_record(root):
    record = opened(root)
    first, before = node_code.copy_code(record), contents(root)
    assert first.scripts == first.shim.parent
    assert first.scripts.parent == record.paths.directory / "code"
    files = filter(Path.is_file, first.scripts.rglob("*"))
    copies = {str(path.relative_to(first.scripts)): path.read_bytes() for path in files}
    assert copies == node_code.read_code()
    assert (node_code.copy_code(record), contents(root)) == (first, before)


def test_a_root_that_is_noexec_gets_the_installed_scripts(root, monkeypatch):
    record = opened(root)
    monkeypatch.setattr(
        node_code.os, "access", lambda path, mode: not Path(path).is_relative_to(root)
    )
    copied = node_code.copy_code(record)
    assert (copied.scripts, copied.shim.is_relative_to(root)) == (node_code.INSTALLED, True)
