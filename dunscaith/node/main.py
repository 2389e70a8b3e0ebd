"""A shim from its start to its exit: python -I -S node.zip CONFIG."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.exec import enter
from dunscaith.node.heartbeat import Heartbeat
from dunscaith.node.machine import Machine
from dunscaith.node.preparation import Stage
from dunscaith.node.program import Program
from dunscaith.node.protocol import Place
from dunscaith.node.resources import take_on_limits
from dunscaith.node.standby import stand_by
from dunscaith.node.task import RETRY, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from dunscaith.node.protocol import Config

# So many nodes make a pass when the supervisor is lost: enough that one can, and no crowd.
RESCUERS = 3
# Seconds for which a shim that has lost its supervisor waits for the record root.
ROOT_PATIENCE = 600


def main(path: str, *visit: str) -> int:
    """With more arguments than the config's path, this is `dunscaith exec`."""
    with open(path) as file:
        config: Config = json.load(file)
    take_on_limits(config)
    if visit:
        return enter(config, *visit)
    processes.adopt_orphans()
    told = {key: os.environ.get(name, "") for key, name in config["variables"].items()}
    ranks = (int(told[key]) for key in ("node_rank", "task", "local_task"))
    place = Place(config, told["node"], *ranks)
    if "stage" in config:
        return Stage(config, place, path).run()
    if "standby" in config:
        return stand_by(config, place.node)
    task = Task(config, place, Program(config, place), Machine())
    code = run_task(Heartbeat(task, told["launcher_address"]))
    if task.obstacle:
        print(task.obstacle, file=sys.stderr)
    return _rescue(config, place, task.is_heir) if code is None else code


def run_task(heartbeat: Heartbeat) -> int | None:
    """Run the task. Returns the shim's exit code, or None if it is now to make a pass."""
    heartbeat.keep()
    task, machine = heartbeat.task, heartbeat.machine
    report = task.report or {}
    if task.signalled_at and not heartbeat.orphaned:
        return 0  # at any other code the scheduler would end the tasks that are still saving
    if not heartbeat.orphaned:
        code = task.failure["exitCode"] if task.failure else 0
        return int(code or report["outcome"] not in ("exited-zero", "killed"))
    limit = machine.monotonic() + ROOT_PATIENCE
    while not task.program.save(report | {"orphaned": True}) and machine.monotonic() < limit:
        machine.sleep(RETRY)
    is_rescuer = task.place.local == 0 and task.place.node_rank < RESCUERS
    return None if is_rescuer or task.is_heir else 0


def _rescue(config: Config, place: Place, is_heir: bool) -> NoReturn:
    # What used to take this process's output went with the supervisor.
    path = os.path.join(os.path.dirname(config["logs"]), f"rescue.{place.node}.log")
    with suppress(OSError):
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
    argv = config["takeOver"] if is_heir else config["rescue"]
    os.execv(argv[0], argv)
