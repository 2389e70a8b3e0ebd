"""The entry point of every process in this package: python -I -S node.zip CONFIG."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.batch.monitor import Monitor
from dunscaith.node.batch.script import ScriptProgram
from dunscaith.node.batch.tasks import MonitorTask, ScriptTask
from dunscaith.node.command import Command
from dunscaith.node.failure import NotStartedError
from dunscaith.node.heartbeat import Heartbeat
from dunscaith.node.machine import Machine
from dunscaith.node.preparation import Stage
from dunscaith.node.program import Program
from dunscaith.node.protocol import Place
from dunscaith.node.standby import stand_by
from dunscaith.node.task import ROOT_RETRY_INTERVAL, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from dunscaith.node.protocol import Config

# How many nodes make a pass when the supervisor is lost: a few, in case some are lost with it.
STEPPING_IN = 3
# Seconds for which a shim that has lost its supervisor waits for the record root.
ROOT_TIMEOUT = 600


def main(path: str, *exec_arguments: str) -> int:
    """Run what the config at `path` asks for, and return the exit code.

    `dunscaith exec` adds the arguments NODE RANK COMMAND...
    """
    with open(path) as file:
        config: Config = json.load(file)
    _apply_limits(config)
    if exec_arguments:
        return exec_in_task(config, *exec_arguments)
    processes.adopt_orphans()
    position = {key: os.environ.get(name, "") for key, name in config["variables"].items()}
    if "script" in config:  # in no step, and beside the first node's monitor
        position = {"node": config["supervisor"]["node"], "launcher_address": "localhost"}
        position |= {"node_rank": "0", "task": "0", "local_task": "1"}
    ranks = (int(position[key]) for key in ("node_rank", "task", "local_task"))
    place = Place(config, position["node"], *ranks)
    if "stage" in config:
        return Stage(config, place, path).run()
    if "standby" in config:
        return stand_by(config, place.node)
    task = _make_task(config, place, path)
    code = run_task(Heartbeat(task, position["launcher_address"]))
    if task.contact_error:
        print(task.contact_error, file=sys.stderr)
    return _step_in(config, place, task.is_heir) if code is None else code


def _make_task(config: Config, place: Place, path: str) -> Task:
    if "steps" not in config:
        return Task(config, place, Program(config, place), Machine())
    processes.rename()
    if "script" in config:
        return ScriptTask(config, place, ScriptProgram(config, place, path), Machine())
    return MonitorTask(config, place, Monitor(config, place), Machine())


def run_task(heartbeat: Heartbeat) -> int | None:
    """Run a task to its end, and return the shim's exit code.

    Return None if the supervisor is lost and this shim is to make a pass in its place.
    """
    heartbeat.run()
    task, machine = heartbeat.task, heartbeat.machine
    report = task.report or {}
    if task.signalled_at and not heartbeat.orphaned:
        return 0  # at any other code the scheduler would end the tasks that are still saving
    if not heartbeat.orphaned:
        code = task.failure["exitCode"] if task.failure else 0
        return int(code or report["outcome"] not in ("exited-zero", "killed"))
    limit = machine.monotonic() + ROOT_TIMEOUT
    while not task.save_report(orphaned=True) and machine.monotonic() < limit:
        machine.sleep(ROOT_RETRY_INTERVAL)
    steps_in = task.place.local == 0 and task.place.node_rank < STEPPING_IN
    return None if steps_in or task.is_heir else 0


def _step_in(config: Config, place: Place, is_heir: bool) -> NoReturn:
    """Replace a shim that has lost its supervisor with a process that makes passes over the job.

    For an heir, that process first starts a successor.
    """
    # This process's output went to srun, which was lost with the supervisor.
    path = os.path.join(os.path.dirname(config["logs"]), f"rescue.{place.node}.log")
    with suppress(OSError):
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
    argv = config["takeOver"] if is_heir else config["rescue"]
    os.execv(argv[0], argv)


def exec_in_task(config: Config, node: str, node_rank: str, *arguments: str) -> int:
    """Replace this process with a command that has the task's setup, variables and image.

    If the command cannot be run, return the exit code that a shell would.
    """
    if os.isatty(0):
        config["entrance"] = config["terminalEntrance"]
    elif container := config["container"]:  # which may be removed before the command ends
        config["entrance"] = container["visitors"]
    # What setup prints must not get into the command's output, nor its traps undo the task's setup.
    config["setup"] = ["{ trap() { :; }", *config["setup"], "} >&2"] if config["setup"] else []
    # The srun on the login node was given none of the job's variables.
    os.environ.update({**config["inherited"], **os.environ})
    rank = int(node_rank)
    command = Command(config, Place(config, node, rank, rank * config["tasksPerNode"], 0))
    try:
        command.enter_work_dir()
        command.read_secrets()
    except (NotStartedError, OSError) as error:
        sys.exit(f"the pod cannot be entered: {error}")
    terminal = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    argv, environment = command.wrap(list(arguments), terminal, os.devnull)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        print(f"{argv[0]} cannot be run: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _apply_limits(config: Config) -> None:
    """Apply the submitter's umask and soft limits.

    The scheduler passes on those of whoever queued the attempt, which may have been cron.
    """
    for name, text in config["limits"].items():
        if name == "umask":
            os.umask(int(text, 8))
            continue
        kind, soft = getattr(resource, name), int(text)
        _, hard = resource.getrlimit(kind)
        if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
            soft = hard
        resource.setrlimit(kind, (soft, hard))
