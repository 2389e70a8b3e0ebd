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
from dunscaith.node.node_sharing import Tenant
from dunscaith.node.program import tail
from dunscaith.node.protocol import ANSWER, CLEAN_UP, PREPARE_NODE, TASK_CONFIG, Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

GLANCE = 0.1
# Seconds between looks at a neighbour that is in the way.
NEIGHBOUR_GLANCE = 0.5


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
            environment, directory = self.command.environment(), os.getcwd()
            own = {"lines": self.lines, "env": environment, "cwd": directory, "log": self._log}
            if self.name == CLEAN_UP:
                self._clean_up(self._tenant(environment), own)
            elif self.name == PREPARE_NODE:
                self._prepare(self._tenant(environment), own)
            else:
                self._run_lines(own)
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

    def _tenant(self, environment: dict[str, str]) -> Tenant:
        allocation = " ".join(self.config["rescue"])  # it has the root and the token
        return Tenant(allocation, self.place.node, self.lines, environment)

    def _prepare(self, tenant: Tenant, own: Json) -> None:
        if (is_needed := tenant.begin_preparing()) is None:
            self._say("prepareNode waits for another job of yours, which uses the same files here")
        while is_needed is None:
            if self._terminated or _has_input_ended(NEIGHBOUR_GLANCE):
                raise NotStartedError("prepareNode was cut short while it waited for another job")
            is_needed = tenant.begin_preparing()
        if not is_needed:
            self._say("another job of yours has run the same prepareNode on this node")
            return
        has_succeeded = False
        try:
            self._run_lines(own)
            has_succeeded = True
        finally:
            tenant.end_preparing(has_succeeded)

    def _clean_up(self, tenant: Tenant, own: Json) -> None:
        uses = [*self.config["command"], *self.config["setup"], *self.config["given"].values()]
        tenant.arrive(uses, own)
        if tenant.is_being_cleaned():
            self._say("the job waits until another of yours has cleaned this node up")
        while tenant.is_being_cleaned():
            if self._terminated or _has_input_ended(NEIGHBOUR_GLANCE):
                break
        self._answer("waiting")
        self._await_the_end()
        first, problems = tenant.harmless_start(self.lines), []
        try:
            if first:
                self._run_lines(own | {"lines": first})
        except (NotStartedError, OSError) as error:
            problems.append(str(error))
        duties = tenant.leave([] if problems else self.lines[len(first) :])
        if not any(each["log"] == self._log for each in duties):
            self._say("cleanUpNode is left to another job of yours, which uses the same files here")
        for each in duties:
            try:
                self._run_lines(each)
            except (NotStartedError, OSError) as error:
                problems.append(f"{error}{'' if each['log'] == self._log else ', for another job'}")
        tenant.end_cleaning()
        if problems:
            raise NotStartedError(problems[0])

    def _await_the_end(self) -> None:
        while not (self._terminated or _has_input_ended(1)):
            pass
        time.sleep(2 * GLANCE)  # for a preparation that the same signal has cut short
        while self._has_tasks():
            time.sleep(GLANCE)

    def _has_tasks(self) -> bool:
        everyone = (pid for each in processes.children().values() for pid in each)
        return any(self._shim_mark in processes.about(pid, "cmdline") for pid in everyone)

    def _run_lines(self, terms: Json) -> None:
        """Run lines with the variables, the directory and the log of the job that has them."""
        argv, output = shell.run_lines(self.name, terms["lines"]), _open_log(terms["log"])
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=terms["env"],
            # Its own is entered already, and may be out of reach by now.
            cwd=None if terms["log"] == self._log else terms["cwd"],
            start_new_session=True,
        )
        if output != subprocess.DEVNULL:
            os.close(output)
        while process.poll() is None:
            if self.name != CLEAN_UP and (_has_input_ended(GLANCE) or self._terminated):
                processes.end_all()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GLANCE)
        if code := shell_code(process.returncode):
            raise NotStartedError(
                f"{self.name} exited with code {code}{last_line(tail(terms['log']))}"
            )

    def _say(self, text: str) -> None:
        with suppress(OSError):
            os.write(_open_log(self._log), f"dunscaith: {text}\n".encode())

    def _answer(self, word: str, problem: str = "") -> None:
        with suppress(OSError):
            os.write(1, f"{ANSWER}{json.dumps([self.place.node, word, problem])}\n".encode())


def _open_log(path: str) -> int:
    """A node is cleaned up even while the record root is out of order."""
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
    except OSError:
        return subprocess.DEVNULL


def _has_input_ended(patience: float | None) -> bool:
    return bool(select.select([0], [], [], patience)[0]) and not os.read(0, 4096)
