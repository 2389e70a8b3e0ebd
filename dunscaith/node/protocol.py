"""What a supervisor and its shims agree on: the config, the datagrams and the names of files.

A supervisor of the first release starts whichever shim is installed, so a shim must be able to do
without any key that `Config` or a datagram has gained since.
"""

from __future__ import annotations

import json
import re
from enum import IntEnum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypedDict

    Json = dict[str, Any]

    class Config(TypedDict):
        """One part's instructions for one attempt. `runtime.task_config` writes them."""

        command: list[str]
        workDir: str
        checkpoint: str | None
        setup: list[str]
        healthCheck: list[str]
        # The submitter's variables, and those that the job and dunscaith set.
        inherited: dict[str, str]
        given: dict[str, str]
        secrets: str | None
        # The words that put a command inside its image.
        entrance: list[str]
        terminalEntrance: list[str]
        serves: bool
        # The scheduler's variables from which a task learns its place.
        variables: dict[str, str]
        role: str
        part: int
        firstNode: int
        nodes: int
        tasks: int
        tasksPerNode: int
        workersPerNode: int
        torchrun: Json | None
        worker: str
        stopSignal: str
        watchOutput: bool
        supervisor: Json
        secret: str
        timeout: float
        leased: bool
        logs: str
        ends: str
        stacks: str
        rescue: list[str]
        # The zip file that this attempt's shims run.
        code: NotRequired[str]
        # For `accelerate launch` and `deepspeed`, which count as torchrun in all else.
        launcher: NotRequired[Json | None]
        # As `adapter.RankVariables` describes them.
        copies: NotRequired[dict[str, str]]
        shares: NotRequired[dict[str, str]]
        # In seconds.
        stallAfter: NotRequired[float | None]
        # The launcher was started with `inherited`, so the node has had its say on those.
        passedOn: NotRequired[bool]
        # The submitter's umask, and soft limits by their names in the module `resource`.
        limits: NotRequired[dict[str, str]]
        # The script that guards a server's port, and the variable that has the key.
        gate: NotRequired[list[str] | None]
        # The name and the lines of what `node.preparation` is to run, in place of the command.
        stage: NotRequired[Json]
        # The tasks whose shims run `takeOver` in place of `rescue`.
        heirs: NotRequired[list[int]]
        takeOver: NotRequired[list[str]]
        # How a shim finds its standby, and what `node.standby` is to keep waiting.
        preload: NotRequired[Json]
        standby: NotRequired[Json]
        # The Pyxis container that `entrance` names, and that `node.container` keeps.
        container: NotRequired[Json | None]


class Order(IntEnum):
    WAIT = 0
    RUN = 1
    STOP = 2  # send the stop signal
    DUMP = 3  # save the workers' stacks
    KILL = 4
    LEAVE = 5


BEATS_PER_TIMEOUT = 10
# Seconds by which a shim's lease may outlast an heir's. It has room for two of the heir's beats.
SLACK = 1
# Stands for the node's name in the words that enter an image.
THIS_NODE = "\0"
# The pod, the node, the kind and the number. worker.sh spells a worker's too.
LOG_NAME = re.compile(r"(?:(.+)@)?(.+)\.(task|rank|node)-([0-9]+)\.log")
# What the name of a task's config starts with.
TASK_CONFIG = "orders-"
PREPARE_JOB, PREPARE_NODE, CLEAN_UP = "prepareJob", "prepareNode", "cleanUpNode"
PRELOAD = "preload"
# The files in an attempt's directory that say how it started. The second holds the reason.
WARM, COLD = "warm", "cold"
# What a stage's line to the supervisor starts with. Its node, a word and a problem follow, in JSON.
ANSWER = "dunscaith: "


class Place:
    """Where a task stands. A launcher counts within its own part."""

    def __init__(
        self, config: Config, node: str, node_rank: int, task: int, local_task: int
    ) -> None:
        self.node, self.node_rank, self.local = node, node_rank, local_task
        # Each role has one task on a node.
        self.leads, self.number = task == 0, config["firstNode"] + task
        self.pod = config["role"] and f"{config['role']}-{node_rank}"
        self.stem = f"{self.pod}@{node}" if self.pod else node
        self.log, self.node_log = task_log(self.stem, self.number), f"{self.stem}.node-0.log"

    def worker_log(self, rank: int) -> str:
        return f"{self.stem}.rank-{rank}.log"


def task_log(stem: str, task: int) -> str:
    return f"{stem}.task-{task}.log"


def report_name(task: int) -> str:
    return f"task-{task}.json"


def seal(secret: str, message: Json) -> bytes:
    return json.dumps({"secret": secret, **message}).encode()


def is_sealed(secret: str, datagram: bytes) -> bool:
    """The secret comes first, so that a stranger's datagram is dropped before it is parsed."""
    expected = f'{{"secret": "{secret}"'.encode()
    # As numbers, which takes the same time wherever they differ. hmac would cost megabytes.
    return not int.from_bytes(expected) ^ int.from_bytes(datagram[: len(expected)])
