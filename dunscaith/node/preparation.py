"""Runs prepareJob, prepareNode or cleanUpNode on one node, in a step beside the tasks'.

It answers the supervisor on its standard output. The end of its standard input says that the
allocation's last attempt is over. No step can start in a job that is being ended, so the step for
cleanUpNode starts before the first attempt, and waits.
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
from dunscaith.node.failure import NotStartedError, last_line, shell_code, tail
from dunscaith.node.machine import ENDING_SIGNALS
from dunscaith.node.node_sharing import NodeShare
from dunscaith.node.protocol import ANSWER, CLEAN_UP, PREPARE_NODE, TASK_CONFIG, Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

POLL_INTERVAL = 0.1
# Seconds between polls while this job waits for another on the node.
NEIGHBOUR_POLL_INTERVAL = 0.5


class Stage:
    """The process that runs one *stage* on one node: prepareJob, prepareNode or cleanUpNode."""

    def __init__(self, config: Config, place: Place, path: str) -> None:
        self.config, self.place, self.command = config, place, Command(config, place)
        self.name, self.lines = config["stage"]["name"], config["stage"]["lines"]
        self._log = os.path.join(config["logs"], place.node_log)
        # Each of this job's shims has this in its arguments.
        self._shim_mark = os.path.join(os.path.dirname(path), TASK_CONFIG)
        self._terminated = False
        for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, self._on_signal)

    def run(self) -> int:
        """Run the lines, and tell the supervisor how they ended.

        Always return 0, since the scheduler would take any other exit code for the job's failure.
        """
        problem = ""
        try:
            self.command.read_secrets()
            self.command.enter_work_dir()
            environment, directory = self.command.environment(), os.getcwd()
            own = {"lines": self.lines, "env": environment, "cwd": directory, "log": self._log}
            if self.name == CLEAN_UP:
                self._clean_up(self._share(environment), own)
            elif self.name == PREPARE_NODE:
                self._prepare(self._share(environment), own)
            else:
                self._run_lines(own)
        except NotStartedError as error:
            problem = str(error)
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}"
        self._answer("failed" if problem else "done", problem[:500])
        # What the lines have left running, such as a mount's daemon, lasts as long as this step.
        while not problem and processes.descendants() and not _has_input_ended(None):
            pass
        processes.kill_all()
        return 0

    def _on_signal(self, number: int, frame: object) -> None:
        self._terminated |= number in ENDING_SIGNALS

    def _share(self, environment: dict[str, str]) -> NodeShare:
        # The root and the token name the allocation, and the job's id one of a pack's members.
        allocation = " ".join((*self.config["rescue"], self.config["given"]["DISPATCH_JOB_ID"]))
        return NodeShare(allocation, self.place.node, self.lines, environment)

    def _prepare(self, share: NodeShare, own: Json) -> None:
        """Wait for any job in the way, and run prepareNode unless a job has run the same lines."""
        if (is_needed := share.begin_preparing()) is None:
            self._write_log(
                "prepareNode waits for another job of yours, which uses the same files here"
            )
        while is_needed is None:
            if self._terminated or _has_input_ended(NEIGHBOUR_POLL_INTERVAL):
                raise NotStartedError("prepareNode was cut short while it waited for another job")
            is_needed = share.begin_preparing()
        if not is_needed:
            self._write_log("another job of yours has run the same prepareNode on this node")
            return
        has_succeeded = False
        try:
            self._run_lines(own)
            has_succeeded = True
        finally:
            share.end_preparing(has_succeeded)

    def _clean_up(self, share: NodeShare, own: Json) -> None:
        """Register with the node's other jobs, wait for this job's end, and run cleanUpNode."""
        uses = [*self.config["command"], *self.config["setup"], *self.config["given"].values()]
        share.arrive(uses, own)
        if share.is_being_cleaned():
            self._write_log("the job waits until another of yours has cleaned this node up")
        while share.is_being_cleaned():
            if self._terminated or _has_input_ended(NEIGHBOUR_POLL_INTERVAL):
                break
        self._answer("waiting")
        self._await_last_task()
        first, problems = share.harmless_lines(self.lines), []
        try:
            if first:
                self._run_lines(own | {"lines": first})
        except (NotStartedError, OSError) as error:
            problems.append(str(error))
        clean_ups = share.leave([] if problems else self.lines[len(first) :])
        if not any(each["log"] == self._log for each in clean_ups):
            self._write_log(
                "cleanUpNode is left to another job of yours, which uses the same files here"
            )
        for each in clean_ups:
            try:
                self._run_lines(each)
            except (NotStartedError, OSError) as error:
                problems.append(f"{error}{'' if each['log'] == self._log else ', for another job'}")
        share.end_cleaning()
        if problems:
            raise NotStartedError(problems[0])

    def _await_last_task(self) -> None:
        """Wait until no attempt will follow, and all the job's shims on this node have exited."""
        while not (self._terminated or _has_input_ended(1)):
            pass
        time.sleep(2 * POLL_INTERVAL)  # for a preparation that the same signal has cut short
        while self._has_tasks():
            time.sleep(POLL_INTERVAL)

    def _has_tasks(self) -> bool:
        everyone = (pid for each in processes.process_tree().values() for pid in each)
        return any(self._shim_mark in processes.read(pid, "cmdline") for pid in everyone)

    def _run_lines(self, script: Json) -> None:
        """Run lines with the variables, the directory and the log of the job that has them."""
        argv, output = shell.run_lines(self.name, script["lines"]), _open_log(script["log"])
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=script["env"],
            # This job's directory is entered already, and may be out of reach by now.
            cwd=None if script["log"] == self._log else script["cwd"],
            start_new_session=True,
        )
        if output != subprocess.DEVNULL:
            os.close(output)
        while process.poll() is None:
            if self.name != CLEAN_UP and (_has_input_ended(POLL_INTERVAL) or self._terminated):
                processes.kill_all()
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_INTERVAL)
        if code := shell_code(process.returncode):
            raise NotStartedError(
                f"{self.name} exited with code {code}{last_line(tail(script['log']))}"
            )

    def _write_log(self, text: str) -> None:
        with suppress(OSError):
            os.write(_open_log(self._log), f"dunscaith: {text}\n".encode())

    def _answer(self, state: str, problem: str = "") -> None:
        with suppress(OSError):
            os.write(1, f"{ANSWER}{json.dumps([self.place.node, state, problem])}\n".encode())


def _open_log(path: str) -> int:
    """Open a log, or fall back on /dev/null so that an outage of the root stops no clean-up."""
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
    except OSError:
        return subprocess.DEVNULL


def _has_input_ended(timeout: float | None) -> bool:
    """Wait up to `timeout` seconds for the supervisor to close this process's stdin."""
    return bool(select.select([0], [], [], timeout)[0]) and not os.read(0, 4096)
