"""What a supervisor and its shims agree on: the config, the datagrams and the names of files.

A supervisor starts the copy of the shim that it has put into the record, so both sides are always
of the same release.
"""

from __future__ import annotations

import json
import os
import re
from enum import IntEnum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypedDict

    Json = dict[str, Any]

    class Config(TypedDict):
        """The instructions for one part of one attempt, which `supervisor.task_config` writes.

        A part is one role of a job, or the whole of a job without roles. Times are in seconds.
        """

        # What to run.
        command: list[str]
        workDir: str
        checkpoint: str | None
        setup: list[str]
        healthCheck: list[str]
        torchrun: Json | None
        # For `accelerate launch` and `deepspeed`, which count as torchrun in all else.
        launcher: Json | None
        # The paths of worker.sh, and of the zip file that this attempt's shims run.
        worker: str
        code: str
        serves: bool
        # The script that guards a server's port, and the variable that has the key.
        gate: list[str] | None

        # The submitter's variables, with which srun was started.
        inherited: dict[str, str]
        # The variables that the job and dunscaith set, and the path of the file with the secrets.
        given: dict[str, str]
        secrets: str | None
        # As `adapter.RankVariables` describes them.
        copies: dict[str, str]
        shares: dict[str, str]
        stepGuard: dict[str, str]
        # The submitter's umask, and soft limits by their names in the module `resource`.
        limits: dict[str, str]

        # The arguments that put a command inside its image, without a terminal and with one.
        entrance: list[str]
        terminalEntrance: list[str]
        # The Pyxis container that `entrance` names, and that `node.container` keeps.
        container: Json | None

        # The names of the scheduler's variables from which a task learns its node and its rank.
        variables: dict[str, str]
        role: str
        # The part's position in the job, and that of its first node among the job's nodes.
        part: int
        firstNode: int
        # `tasks` counts the whole job, and the others only this part.
        nodes: int
        tasks: int
        tasksPerNode: int
        workersPerNode: int

        stopSignal: str
        watchOutput: bool
        stallAfter: float | None
        # The GPUs that the part has asked for on each node.
        gpus: int
        idleAfter: float | None

        # The heartbeat: where to send it, the secret that marks it, and the node timeout.
        supervisor: Json
        secret: str
        timeout: float
        # Whether the command is killed when the supervisor has been silent for that timeout.
        leased: bool
        # The argv that a shim becomes when it has lost the supervisor.
        rescue: list[str]
        # The tasks whose shims become `takeOver` in place of `rescue`.
        heirs: NotRequired[list[int]]
        takeOver: NotRequired[list[str]]

        # The attempt's directories for logs, for the tasks' reports and for stack dumps.
        logs: str
        ends: str
        stacks: str

        # The hooks' archive and settings, and the programs that get `resumeArgs` from them.
        hooks: NotRequired[Json]
        # The name and the lines of what `node.preparation` is to run, in place of the command.
        stage: NotRequired[Json]
        # How a shim finds its standby, and what `node.standby` is to keep waiting.
        preload: NotRequired[Json]
        standby: NotRequired[Json]
        # In a batch job: how the script's steps are started and found, as in `adapter.ScriptStart`,
        # and for the script's own shim its files and relays.
        steps: NotRequired[Json]
        script: NotRequired[Json]


class Order(IntEnum):
    """What the supervisor tells every shim to do. A later order always has a higher value."""

    WAIT = 0
    RUN = 1
    STOP = 2  # send the stop signal
    DUMP = 3  # save the workers' stacks
    KILL = 4
    LEAVE = 5  # exit, once the task has reported


class Signal(IntEnum):
    """Why a batch job gets a signal that the supervisor lists in its answers."""

    FORWARDED = 0  # somebody sent it to the batch script
    SCRIPT_WARNING = 1
    STEPS_WARNING = 2


BEATS_PER_TIMEOUT = 10
# Seconds by which a shim's lease may outlast an heir's. It has room for two of the heir's beats.
SLACK = 1
# Stands for the node's name in the arguments that enter an image.
THIS_NODE = "\0"
# A log's name has the pod, the node, the kind and the number. worker.sh builds such names too.
LOG_NAME = re.compile(r"(?:(.+)@)?(.+)\.(task|rank|node)-([0-9]+)\.log")
# What the name of a task's config starts with.
TASK_CONFIG = "orders-"
PREPARE_JOB, PREPARE_NODE, CLEAN_UP = "prepareJob", "prepareNode", "cleanUpNode"
PRELOAD = "preload"
# The files in an attempt's directory that say how it started. The second holds the reason.
WARM, COLD = "warm", "cold"
# What a preparation's line to the supervisor starts with. [node, state, problem] follows, in JSON.
ANSWER = "dunscaith: "
# The number of a batch job's script among its tasks. The monitors follow.
SCRIPT_TASK = 0
# Has the path of the script's config, in all that a batch job starts. With this prefix, srun passes
# it on whatever --export says.
CONFIG_VARIABLE = "SLURM_DUNSCAITH_CONFIG"
# What a monitor tells each `step_task` at the start of a stop, and at its end.
STOP_IS_HANDLED, MAY_EXIT = b"s", b"x"
# What it tells one when the other ranks have saved, and if it cannot see all of the GPUs itself.
IS_RESCUED, READ_GPUS = b"r", b"g"
# A `step_task` sends lines of JSON. Each is a list that starts with one of these.
HAS_PRINTED, HAS_FAILED, HAS_USED, HAS_READ_GPUS = "printed", "failed", "used", "gpus"


class Place:
    """A task's node, ranks and log names. The arguments count within one part, as srun does."""

    def __init__(
        self, config: Config, node: str, node_rank: int, task: int, local_task: int
    ) -> None:
        self.node, self.node_rank, self.local = node, node_rank, local_task
        # `leads` marks the part's first task, and `number` counts across the job. Adding the first
        # node's position is right because a job with roles has one task on each node.
        self.leads, self.number = task == 0, config["firstNode"] + task
        self.pod = config["role"] and f"{config['role']}-{node_rank}"
        self.stem = f"{self.pod}@{node}" if self.pod else node
        self.log, self.node_log = task_log(self.stem, self.number), f"{self.stem}.node-0.log"

    def worker_log(self, rank: int) -> str:
        return f"{self.stem}.rank-{rank}.log"


def own_environment() -> dict[str, str]:
    """Return the variables with which `runtime/relay.sh` was started, before it started Python."""
    with open("/proc/self/environ", "rb") as file:
        found = dict(each.partition("=")[::2] for each in os.fsdecode(file.read()).split("\0")[:-1])
    del found["LD_LIBRARY_PATH"]
    return {name.removeprefix("DISPATCH_KEPT_"): value for name, value in found.items()}


def task_log(stem: str, task: int) -> str:
    return f"{stem}.task-{task}.log"


def report_name(task: int) -> str:
    return f"task-{task}.json"


def seal(secret: str, message: Json) -> bytes:
    """Encode a datagram, with the attempt's secret as its first key."""
    return json.dumps({"secret": secret, **message}).encode()


def is_sealed(secret: str, datagram: bytes) -> bool:
    """Return whether a datagram starts with the secret, without parsing what a stranger sent."""
    expected = f'{{"secret": "{secret}"'.encode()
    # XOR takes the same time wherever the bytes differ. Importing hmac would cost megabytes.
    return not int.from_bytes(expected) ^ int.from_bytes(datagram[: len(expected)])
