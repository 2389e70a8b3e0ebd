"""Runs prepareJob, prepareNode or cleanUpNode on one node, in a step beside the tasks'.

It answers on its standard output, and the end of its standard input says that the allocation's
last attempt is over. No step can start in a job that is being ended, so cleanUpNode waits for that.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress

from dunscaith.node import processes, shell
from dunscaith.node.command import Command
from dunscaith.node.failure import NotStartedError, last_line, shell_code
from dunscaith.node.machine import ENDING_SIGNALS
from dunscaith.node.program import tail
from dunscaith.node.protocol import ANSWER, CLEAN_UP, TASK_CONFIG, Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

GLANCE = 0.1


class Stage:
    def __init__(self, config: Config, place: Place, path: str) -> None:
        self.config, self.place, self.command = config, place, Command(config, place)
        self.name, self.lines = config["stage"]["name"], config["stage"]["lines"]
        self._log = os.path.join(config["logs"], place.node_log)
        # Each of this job's shims has this in its arguments.
        self._shim_mark = os.path.join(os.path.dirname(path), TASK_CONFIG)
        self._terminated = False
        for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, self._signalled)

    def run(self) -> int:
        """The exit code is 0, since the scheduler would take any other for the job's failure."""
        problem = ""
        try:
            self.command.read_secrets()
            self.command.enter_work_dir()
            if self.name == CLEAN_UP:
                self._answer("waiting")
                self._await_the_end()
            self._run_lines()
        except NotStartedError as error:
            problem = str(error)
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}"
        self._answer("failed" if problem else "done", problem[:500])
        # What it has left running, such as a mount's daemon, lasts as long as this step.
        while not problem and processes.descendants() and not _has_input_ended(None):
            pass
        processes.end_all()
        return 0

    def _signalled(self, number: int, frame: object) -> None:
        self._terminated |= number in ENDING_SIGNALS

    def _await_the_end(self) -> None:
        while not (self._terminated or _has_input_ended(1)):
            pass
        time.sleep(2 * GLANCE)  # for a preparation that the same signal has cut short
        while self._has_tasks():
            time.sleep(GLANCE)

    def _has_tasks(self) -> bool:
        everyone = (pid for each in processes.children().values() for pid in each)
        return any(self._shim_mark in processes.about(pid, "cmdline") for pid in everyone)

    def _run_lines(self) -> None:
        argv, output = shell.run_lines(self.name, self.lines), self._open_log()
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=self.command.environment(),
            start_new_session=True,
        )
        while process.poll() is None:
            if self.name != CLEAN_UP and (_has_input_ended(GLANCE) or self._terminated):
                processes.end_all()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GLANCE)
        if code := shell_code(process.returncode):
            raise NotStartedError(
                f"{self.name} exited with code {code}{last_line(tail(self._log))}"
            )

    def _open_log(self) -> int:
        """A node is cleaned up even while the record root is out of order."""
        try:
            return os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        except OSError:
            return subprocess.DEVNULL

    def _answer(self, word: str, problem: str = "") -> None:
        with suppress(OSError):
            os.write(1, f"{ANSWER}{json.dumps([self.place.node, word, problem])}\n".encode())


def _has_input_ended(patience: float | None) -> bool:
    return bool(select.select([0], [], [], patience)[0]) and not os.read(0, 4096)
