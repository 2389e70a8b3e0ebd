"""Whatever a task's pipe, logs and directories hold, it reports, and makes up no success."""

import json
import os
import shutil
from pathlib import Path

import pytest

from dunscaith.node import processes
from dunscaith.node.failure import last_line, read_failure
from dunscaith.node.program import Program
from dunscaith.node.protocol import Order
from dunscaith.node.task import Task
from dunscaith.policy.evidence import Failure, TaskReport
from tests import noise
from tests.node.standing_in import StillMachine, first_place, shim_config

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("no_fsync")]

TORCHRUN = {"programAt": None, "wrapsWorkers": True, "restarts": False, "c10d": False}
PIPE_WORDS = ("\nset-up 0 0\n", "\nentered 0 0\n", "\nstart 0 7\n", "\nstart 1 0\n", "absent 0 0\n")
PIPE_WORDS += ("\nexit 0 0\n", "\nexit 5 999999999\n", "start ", "exit ", "0 ", "0\n")
LOG_WORDS = ("Root Cause", "rank : ", "rank : 3", "exitcode : ", "exitcode : -9", "exitcode : 0")
LOG_WORDS += ("[rank0]: ", "RuntimeError: ", "torch.OutOfMemoryError", "CUDA", " out of memory")
LOG_WORDS += ("ChildFailedError", "Broken pipe")


class Pretender(Program):
    """It has the real pipe and files. Its command is only some words on the pipe, and a code."""

    def __init__(self, config, said, code):
        super().__init__(config, first_place(config))
        self.said, self.code = said, code

    def prepare(self):
        pass

    def start(self, masters):
        pass

    def wait(self):
        with open(self._writing, "wb", closefd=False) as pipe:
            pipe.write(self.said + b"\nend 0 0\n")
        return self.code

    def end(self):
        for descriptor in {self._log, self._reading, self._writing} - {-1}:
            os.close(descriptor)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "adopted", set())
    return shim_config(tmp_path, torchrun=TORCHRUN)


def report_of(config, said=b"", code=0):
    program, machine = Pretender(config, said, code), StillMachine()
    task = Task(config, program.place, program, machine)
    machine.wake_up = task.woken.set
    task.obey(Order.RUN)
    task.dismissed.set()
    task.run()
    return TaskReport.model_validate_json(json.dumps(task.report))


def test_only_whole_messages_come_out_of_the_pipe(config):
    odd = [b"start 1", b"start -1 5", b"start 1 0", b"exit 1 " + b"9" * 5000, b" exit 1 1"]
    for junk in (*odd, *noise.random_bytes(100)):
        program = Pretender(config, b"start 0 7\n%b\nexit 0 3" % junk, 0)
        assert program.open()
        writer = StillMachine().background(program.wait)
        assert list(program.messages()) == [("start", 0, 7), ("exit", 0, 3)], junk
        writer.join()
        program.end()


def test_nothing_on_the_pipe_turns_a_failure_into_a_success(config):
    assert report_of(config, b"start 0 7\nexit 0 0").outcome == "exited-zero"
    for junk in map(str.encode, noise.random_text(100, PIPE_WORDS)):
        assert report_of(config, junk, code=3).outcome in ("failed", "not-started"), junk
        assert report_of(config, junk + b"\nexit 2 3").outcome != "exited-zero", junk
        assert report_of(config, junk + b"\nstart 2 7").outcome != "exited-zero", junk


@pytest.mark.parametrize("code", [1, 3, 134])
def test_any_log_gives_a_failure_that_the_supervisor_can_read(config, code):
    junk = [each.decode(errors="replace") for each in noise.random_bytes(50)]
    for text in (*noise.random_text(300, LOG_WORDS), *junk):
        tail = text[-8192:]
        found = read_failure("n1", "", 0, code, "2030-01-01T00:00:00Z", "log", tail)
        failure = Failure.model_validate_json(json.dumps(found))
        assert (failure.rank, failure.exit_code) == (0, code) or "Root Cause" in tail
        assert not (failure.follows_peer and failure.gpu_out_of_memory)
        assert "\n" not in last_line(tail)


@pytest.mark.parametrize("impostor", noise.IMPOSTORS)
@pytest.mark.parametrize(
    "name",
    ["logs/n1.task-0.log", "logs/n1.rank-0.log", "ends/task-0.json", "ends/.task-0.json", "ends"],
)
def test_a_task_reports_whatever_lies_in_the_place_of_its_files(config, tmp_path, name, impostor):
    shutil.rmtree(path := Path(tmp_path, name), ignore_errors=True)
    noise.IMPOSTORS[impostor](path)
    report = report_of(config, b"start 0 7\nexit 0 3", code=1)
    if report.outcome != "not-started" or name != "logs/n1.task-0.log":
        assert (report.outcome, report.failure.exit_code) == ("failed", 3)
