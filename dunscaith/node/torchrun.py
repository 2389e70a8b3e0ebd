"""What torchrun is told, and what is heard of its workers."""

from __future__ import annotations

import os

from dunscaith.node.protocol import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json


def wraps_workers(config: Config) -> bool:
    """Whether torchrun is the command, and runs worker.sh in place of each worker."""
    return bool((config["torchrun"] or {}).get("wrapsWorkers"))


def rendezvous(config: Config, place: Place, address: str, port: int) -> Json:
    """The variables that stand for torchrun's flags. Its ranks count within one role."""
    flags = config["torchrun"] or {}
    wiring: Json = {"PET_NNODES": config["nodes"], "PET_NODE_RANK": place.node_rank}
    wiring |= {"PET_MASTER_ADDR": address, "PET_MASTER_PORT": port}
    wiring["PET_NPROC_PER_NODE"] = config["workersPerNode"]
    if wraps_workers(config) and not flags["restarts"]:
        # Where the scheduler signals torchrun itself, it must not cut a save short.
        wiring["PET_SHUTDOWN_TIMEOUT"] = 86400
    if ":" in address or flags.get("c10d"):
        host = f"[{address}]" if ":" in address else address
        wiring["PET_RDZV_ENDPOINT"] = f"{host}:{port}"
    if flags.get("c10d"):
        wiring["PET_RDZV_ID"] = os.path.basename(os.path.dirname(config["logs"]))
        wiring["PET_RDZV_CONF"] = f"is_host={int(place.leads)}"
        if place.leads:
            wiring["PET_LOCAL_ADDR"] = address
    return wiring


def wrap(
    config: Config, place: Place, given: dict[str, str], pipe: str
) -> tuple[list[str], dict[str, str]]:
    """The command, and the variables that put worker.sh before each worker."""
    argv, flags = list(config["command"]), config["torchrun"] or {}
    python, wrapping = given.get("PYTHON_EXEC", "parent"), {}
    if flags["programAt"] is None:
        wrapping["PYTHON_EXEC"] = config["worker"]
    else:
        argv.insert(flags["programAt"], config["worker"])
        python = ""
    wrapping["DISPATCH_WORKER_PYTHON"] = python
    wrapping["DISPATCH_WORKER_PIPE"] = pipe
    wrapping["DISPATCH_WORKER_LOGS"] = os.path.join(config["logs"], place.stem)
    wrapping["DISPATCH_WORKER_RESTARTS"] = "yes" if flags["restarts"] else ""
    wrapping["DISPATCH_WORKER_REDIRECTED"] = "yes" if flags.get("redirects") else ""
    return argv, wrapping


class Workers:
    """What worker.sh has said of one torchrun's workers."""

    def __init__(self, config: Config) -> None:
        # torchrun itself starts them again after a failure.
        self.restarts = bool((config["torchrun"] or {}).get("restarts"))
        # The process ids of those that are running, by rank.
        self.living: dict[int, int] = {}
        self.ranks: frozenset[int] = frozenset()
        self.absent = self.killed = False
        self.failure_to_retry: Json | None = None

    def started(self, rank: int, pid: int) -> None:
        self.living[rank], self.failure_to_retry = pid, None
        self.ranks |= {rank}

    @property
    def have_left(self) -> bool:
        return bool(self.ranks) and not self.living

    @property
    def unfinished(self) -> bool:
        """One that never said how it ended did not succeed, whatever torchrun was told."""
        return bool(self.living) or self.killed
