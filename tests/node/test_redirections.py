"""Which files of its own a worker is known to have written to."""

import os
import signal
import subprocess
import sys

import pytest

from dunscaith.node.redirections import Redirections

# Works for long enough to count as the worker, says so, and leaves at the next line of input.
WORKER = (
    f"{sys.executable} -c 'import os, time\n"
    'while time.process_time() < 0.1: pass\nos.write(3, b"ready\\n"); input()\''
)


@pytest.fixture
def start(tmp_path):
    """Run shell lines that report on file 3, and return the shell and what follows its output."""
    shells = []

    def start(lines):
        (log := tmp_path / "log").touch()
        argv = ["bash", "-c", f"exec 3>&1 >log 2>&1; {lines}"]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        shells.append(subprocess.Popen(argv, cwd=tmp_path, start_new_session=True, **pipes))
        assert shells[0].stdout.readline() == b"ready\n"
        return shells[0], Redirections(log.stat())

    yield start
    with shells[0] as shell:
        os.killpg(shell.pid, signal.SIGKILL)


def go_on(shell):
    os.write(shell.stdin.fileno(), b"\n")
    assert shell.stdout.readline() == b"ready\n"


def test_a_poll_between_the_workers_end_and_its_shells_forgets_nothing(start, tmp_path):
    shell, redirections = start(f"{WORKER} >out 2>&1; echo ready >&3; read")
    redirections.poll(shell.pid)
    go_on(shell)
    redirections.poll(shell.pid)
    assert redirections.names(None) == [str(tmp_path / "out")]


@pytest.mark.parametrize("second", ["", "other"])
def test_the_next_programs_files_take_the_place_of_the_firsts(start, tmp_path, second):
    shell, redirections = start(f"{WORKER} >out 2>&1; {WORKER} >>{second or 'log'} 2>&1; exit")
    redirections.poll(shell.pid)
    go_on(shell)
    redirections.poll(shell.pid)
    redirections.poll(shell.pid)
    assert redirections.names(None) == ([str(tmp_path / second)] if second else [])
