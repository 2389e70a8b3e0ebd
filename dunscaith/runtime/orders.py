"""The private file from which each shim learns what to run."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from dunscaith.adapter import RankVariables
from dunscaith.engine.request import runtime_argv
from dunscaith.engine.status import NO_CAUSE
from dunscaith.records.events import Claimed
from dunscaith.records.paths import RootPaths
from dunscaith.records.record import Record

SHIM = Path(__file__).with_name("shim.py")
WORKER = Path(__file__).with_name("worker.sh")


def write_orders(
    record: Record,
    root: RootPaths,
    claim: Claimed,
    command: Sequence[str],
    variables: RankVariables,
    port: int,
    secret: str,
) -> list[str]:
    """Returns the argv of a shim."""
    job, paths = record.job, record.paths.attempt(claim.attempt)
    resilience, torchrun = job.resilience, job.torchrun
    for directory in (paths.logs, paths.ends):
        record.disk.make_directory(directory)
    environment = record.read_private(record.paths.environment)
    given = {name: environment.pop(name) for name in job.env_names}
    orders = {
        "command": list(command),
        "workDir": job.work_dir,
        "checkpoint": job.checkpoint,
        "setup": job.launch.setup,
        "healthCheck": resilience.health_check,
        # Logs are files, which Python would otherwise fill a block at a time.
        "inherited": {"PYTHONUNBUFFERED": "1"} | environment,
        "given": given | _dispatch(record, claim),
        "variables": asdict(variables),
        "nodes": job.nodes,
        "tasksPerNode": job.tasks_per_node,
        "workersPerNode": job.workers_per_node if torchrun else job.gpus_per_node or 1,
        "torchrun": torchrun.model_dump() if torchrun else None,
        "worker": str(WORKER),
        "stopSignal": resilience.stop_signal or "SIGTERM",
        "watchOutput": resilience.stall_after is not None,
        "supervisor": {"node": claim.supervisor_node, "host": os.uname().nodename, "port": port},
        "secret": secret,
        "timeout": resilience.node_timeout.total_seconds(),
        "leased": job.policy.leased,
        "logs": str(paths.logs),
        "ends": str(paths.ends),
        "stacks": str(paths.stacks),
        "rescue": runtime_argv(job.python, root, "rescue", claim.token),
    }
    path = record.paths.orders(claim.attempt)
    record.write_private(path, orders)
    return [job.python, "-I", "-S", "-Xutf8", str(SHIM), str(path)]


def _dispatch(record: Record, claim: Claimed) -> dict[str, str]:
    ends = [attempt.end for attempt in record.state.attempts[: claim.attempt - 1] if attempt.end]
    variables = {
        "DISPATCH_JOB_ID": record.id,
        "DISPATCH_ATTEMPT": str(claim.attempt),
        "DISPATCH_LAST_CAUSE": (ends[-1].ending.cause if ends else None) or NO_CAUSE,
        "DISPATCH_CHECKPOINT": record.job.checkpoint,
        "DISPATCH_DEADLINE": claim.deadline and f"{claim.deadline.timestamp():.0f}",
        "DISPATCH_DONE_FILE": str(record.paths.attempt(claim.attempt).done_file),
    }
    return {name: value for name, value in variables.items() if value}
