"""The steps beside the tasks, with a shell script in the place of srun."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

from dunscaith.engine.host import Host
from dunscaith.node.protocol import ANSWER
from dunscaith.records.root import Root
from dunscaith.supervisor.batch_script import PartCommand, save_batch
from dunscaith.supervisor.machine import spawn
from dunscaith.supervisor.node_steps.starter import NodeStep, RunningShims
from dunscaith.supervisor.takeover import STARTED, start_successor
from dunscaith_slurm import ADAPTER
from tests.cluster.handle import wait_for
from tests.records.making import opened

# A whole BatchMachine would take this process's signals.
MACHINE = SimpleNamespace(spawn=spawn)


@pytest.fixture
def fake_srun(tmp_path):
    """Make an srun that writes its arguments to `argv`, and then runs some lines of shell."""

    def make(lines):
        path = tmp_path / "srun"
        path.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" > {tmp_path}/argv\n{lines}\n")
        path.chmod(0o755)
        return [str(path)]

    return make


def answer(*fields):
    return f"echo '{ANSWER}{json.dumps(fields)}'"


def test_a_step_keeps_each_nodes_latest_answer_and_runs_until_it_is_released(root, fake_srun):
    record = opened(root)
    record.make_directory(record.paths.attempt(1).directory)
    lines = [answer("n1", "waiting", ""), "echo srun: slow", answer("n2", "failed", "no disk")]
    srun = fake_srun("\n".join([*lines, "cat", answer("n1", "done", "")]))
    request = NodeStep("cleanUpNode", ["n1", "n2"], srun, os.environ, ["shim"])
    step = RunningShims(request, ADAPTER, MACHINE, record, 1)
    wait_for(lambda: step.nodes_with("failed"))
    assert (step.nodes_with("waiting"), step.is_over) == ({"n1"}, False)
    step.release()
    wait_for(lambda: step.is_over)
    step.kill(keep_step=False)
    assert step.statuses == {"n1": "done", "n2": "failed"}
    assert (step.problems, step.output) == ({"n2": "no disk"}, "srun: slow\n")
    assert "no disk" in record.paths.attempt(1).stage_log("cleanUpNode").read_text()


def test_a_successor_is_started_on_its_node_with_the_batch_scripts_srun(root, tmp_path, fake_srun):
    record = opened(root, python=sys.executable)
    token, srun = f"{record.id}-2", fake_srun(f"echo '{STARTED.decode().strip()}'")
    save_batch(record, token, [PartCommand(srun, ["fit"])])
    start_successor(Host(Root(root, "shim")), record, "n2", token, 3)
    argv = (tmp_path / "argv").read_text().splitlines()
    assert {"--nodelist=n2", "--ntasks=1"} <= {*argv}
    assert argv[-4:] == ["take-over", str(root), token, "3"]
