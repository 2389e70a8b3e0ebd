"""The local adapter's variables, logs and steps: all that needs no access to its queue."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from dunscaith.adapter import (
    Adapter,
    Allocation,
    Connection,
    Handle,
    RankVariables,
)
from dunscaith.errors import SchedulerError
from dunscaith.imports import with_own_path
from dunscaith.policy.evidence import Sign
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith_local.scheduler import SPOOL, LocalScheduler

PREFIX = "DUNSCAITH_LOCAL_"
KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "PYTHONUSERBASE")


class LocalOptions(Model):
    """The `local` extension, which has no keys because there is nothing to allocate."""


class LocalAdapter(Adapter):
    namespace = Namespace("local", LocalOptions, LocalOptions)
    rank_variables = RankVariables(
        task=f"{PREFIX}TASK",
        local_task=f"{PREFIX}LOCAL_TASK",
        node_rank=f"{PREFIX}NODE_RANK",
        node=f"{PREFIX}NODE",
        launcher_address=f"{PREFIX}ADDRESS",
    )

    def locate(self, environ: Mapping[str, str], options: Model, transport: str) -> Connection:
        if sys.platform != "linux":
            raise SchedulerError("no cluster adapter: the local one needs Linux")
        state = environ.get("XDG_STATE_HOME", "")
        directory = Path(state) if os.path.isabs(state) else Path.home() / ".local/state"
        connection = with_own_path(
            {name: environ[name] for name in KEPT_VARIABLES if name in environ}
        )
        return connection | {SPOOL: str(directory / "dunscaith-local" / os.uname().nodename)}

    def connect(self, connection: Connection, cluster: str | None, uid: int) -> LocalScheduler:
        return LocalScheduler(connection, cluster, uid)

    def owns_variable(self, name: str) -> bool:
        return name.startswith(PREFIX)

    def read_batch_log(self, text: str, job: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
        return self.read_step_log(text)

    def read_step_log(self, text: str) -> tuple[tuple[Sign, ...], str]:
        return (), "; ".join(text.splitlines()[-3:])[-400:]

    def allocation(self, environ: Mapping[str, str], cluster: str) -> Allocation:
        return Allocation(
            Handle(id=environ[f"{PREFIX}JOB"]),
            int(environ[f"{PREFIX}RESTARTS"]),
            environ[f"{PREFIX}NODE"],
        )

    def step(
        self,
        srun: Sequence[str],
        attempt: int,
        nodes: Sequence[str],
        environ: Mapping[str, str],
    ) -> tuple[list[str], dict[str, str]]:
        return [*srun, ",".join(nodes)], dict(environ)

    def node_step(
        self, srun: Sequence[str], name: str, nodes: Sequence[str], environ: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        *step, _tasks_per_node = srun
        return self.step([*step, "1"], 0, nodes, environ)
