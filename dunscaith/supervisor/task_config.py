"""Builds and writes the private config file that tells a shim what to run.

The config has the variables that are the same for all of a part's tasks. `node.command` adds each
task's own, such as its rank, and builds the environment from them.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dunscaith.engine.describe import NO_CAUSE
from dunscaith.engine.host import Host
from dunscaith.engine.observing.warm_start import why_cold
from dunscaith.engine.request import runtime_argv
from dunscaith.records.events import Claimed
from dunscaith.records.job import Part
from dunscaith.records.record import Record
from dunscaith.records.training import last_success
from dunscaith.spec.launchers import torchrun
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from dunscaith.supervisor.hooks_config import hooks_config, with_resume_args
from dunscaith.supervisor.image import SCRIPTS, container_argv, shared_container
from dunscaith.supervisor.node_code import GATE, STAND_IN, WORKER, copy_code

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json


class ConfiguredPart(NamedTuple):
    """The argv of srun and the shims' config, for one role or for a job without roles."""

    srun: Sequence[str]
    config: "Config"


def write_config(record: Record, path: Path, config: "Config") -> list[str]:
    """Write a config, and return the argv of a shim that reads it."""
    record.write_private(path, config)
    return [record.job.python, "-I", "-S", "-Xutf8", config["code"], str(path)]


def srun_environment(config: "Config") -> dict[str, str]:
    """Add the submitter's variables to ours, so that a prolog sees them as under plain sbatch."""
    return {**os.environ, **config["inherited"]}


def task_config(
    host: Host,
    record: Record,
    claim: Claimed,
    index: int,
    command: Sequence[str],
    heartbeat: Heartbeat,
) -> "Config":
    """Build the config for the shims of `job.parts[index]`."""
    job, paths = record.job, record.paths.attempt(claim.attempt)
    part, resilience, code = job.parts[index], job.resilience, copy_code(record)
    environment = record.read_revised(record.paths.environment, job)
    given = {name: environment.pop(name) for name in job.env_names}
    if part.role:
        given |= record.read_private(record.paths.role_environment(part.role))
    secrets = record.paths.secrets(record.state.first_attempt)
    variables = asdict(host.adapter(job.adapter).rank_variables)
    given = _job_wide_variables(record, claim, variables) | given
    if job.member and job.is_packed:
        # A run after a success is new work, which must not find the old one's files by its id.
        run = f"{job.member.sweep}{last_success(record) or ''}"
        own = host.adapter(job.adapter).member_variables(run, job.member.index, claim.deadline)
        given = own | given
    gate, member_copies = None, variables.pop("member_copies")
    if job.server and job.server.gated:
        gate = [str(code.scripts / GATE), job.server.key_names[0]]
    config: Config = {
        "command": with_resume_args(record, command),
        "workDir": str(record.snapshot) if job.snapshot else job.work_dir,
        "checkpoint": job.checkpoint,
        "setup": list(job.launch.setup),
        "healthCheck": list(resilience.health_check),
        # Logs are files, which Python would otherwise fill a block at a time.
        "inherited": {"PYTHONUNBUFFERED": "1"} | environment,
        "limits": _read_limits(record),
        "given": given | _dispatch_variables(record, claim, part.role),
        "secrets": str(secrets) if job.secret_names else None,
        "entrance": container_argv(host, record, claim, index, code.scripts),
        "terminalEntrance": container_argv(
            host, record, claim, index, code.scripts, terminal=True, shared=False
        ),
        "container": shared_container(host, record, claim, code.scripts),
        "serves": job.server is not None,
        "gate": gate,
        "copies": variables.pop("copies") | (member_copies if job.is_packed else {}),
        "shares": variables.pop("shares"),
        "stepGuard": variables.pop("step_guard"),
        "variables": variables,
        "role": part.role,
        "part": index,
        "firstNode": job.first_node(index),
        "nodes": part.nodes,
        "tasks": job.task_count,
        "tasksPerNode": job.tasks_per_node,
        "workersPerNode": part.workers_per_node if part.torchrun else part.gpus_per_node or 1,
        "launcher": part.launcher.model_dump() if part.launcher else None,
        "torchrun": _torchrun(part),
        "worker": f"{SCRIPTS if part.image else code.scripts}/{WORKER}",
        "stopSignal": resilience.stop_signal or "SIGTERM",
        "watchOutput": resilience.stall_after is not None,
        "stallAfter": resilience.stall_after.total_seconds() if resilience.stall_after else None,
        "gpus": part.gpus_per_node,
        "idleAfter": resilience.idle_after.total_seconds() if resilience.idle_after else None,
        "supervisor": {
            "node": claim.supervisor_node,
            "host": os.uname().nodename,
            "port": heartbeat.port,
        },
        "secret": heartbeat.secret,
        "timeout": resilience.node_timeout.total_seconds(),
        "leased": job.policy.leased,
        "logs": str(paths.logs),
        "ends": str(paths.ends),
        "stacks": str(paths.stacks),
        "rescue": list(runtime_argv(job.python, host.root.paths, "rescue", claim.token)),
        "code": str(code.shim),
    }
    if resilience.hooks:
        config["hooks"] = hooks_config(record, claim, command, code.hooks, heartbeat.secret)
    if heartbeat.heirs:
        argv = runtime_argv(job.python, host.root.paths, "heir", claim.token)
        config |= {"heirs": list(heartbeat.heirs), "takeOver": [*argv, str(claim.attempt)]}
    if resilience.preload and not why_cold(job, part):
        record.disk.make_directory(record.paths.preload, 0o700)
        config["preload"] = {
            "name": f"dunscaith-{claim.token}-{claim.restarts}-{index}",
            "revision": job.revision,
            "resumeArgs": len(config["command"]) - len(command),
            "standIn": str(code.scripts / STAND_IN),
            "setUp": f"{record.paths.preload}/{claim.attempt}-setup-",
            # What a cold start is to note, and where. Each rank adds its number to the name.
            "observed": {
                "who": "workers" if part.torchrun else "command",
                "modules": resilience.preload,
                "attempts": str(paths.directory.parent),
                "attempt": claim.attempt,
                "name": f"observed/{job.revision}-{index}-",
            },
        }
    return config


def write_hosts(record: Record, attempt: int, addresses: Sequence[str]) -> None:
    """Write the /etc/hosts of roles in containers. A role's own name resolves to its first pod."""
    job = record.job
    if not (job.roles and job.containers):
        return
    lines = []
    for index, role in enumerate(job.roles):
        for replica, address in enumerate(addresses[job.span(index)]):
            alias = f" {role.role}" if replica == 0 else ""
            lines.append(f"{address} {role.role}-{replica}{alias}\n")
    text = "".join(lines).encode() + Path("/etc/hosts").read_bytes()
    record.disk.write(record.paths.attempt(attempt).hosts, text)


def _read_limits(record: Record) -> dict[str, str]:
    """Read the submitter's umask and resource limits, which a job of release 0.1 does not have."""
    path = record.paths.limits
    # Unlike a stat, `listing` raises during an outage of the root, and never calls the file absent.
    return record.read_private(path) if path.name in record.listing(path.parent) else {}


def _torchrun(part: Part) -> "Json | None":
    """Describe a part's torchrun to the shim.

    Workers whose output torchrun redirects are wrapped all the same, but get no logs of ours.
    """
    if part.torchrun is None:
        return None
    call = None if part.torchrun.wraps_workers else torchrun.read(part.command)
    redirects = call is not None and not call.has("run_path")
    return part.torchrun.model_dump() | (
        {"wrapsWorkers": True, "redirects": True} if redirects else {}
    )


def _job_wide_variables(record: Record, claim: Claimed, names: "Json") -> dict[str, str]:
    """Return values for the scheduler's variables that make all attempts look like one job.

    They cover the job's name, the restart count and the submit host. `names` maps each of those
    keys to the scheduler's variable, and the three entries are removed from it.
    """
    job = record.job
    # In a job of such a name, Lightning would not check its ranks against the scheduler's.
    suffix = ".job" if job.name in ("bash", "interactive") and job.task_count > 1 else ""
    submitted = record
    if job.member:  # which any node may have opened
        (submitted := record.sibling(job.member.sweep)).refresh()
    values = {
        # The tasks of an array share its name.
        "job_name": submitted.job.name if job.is_batch else job.name + suffix,
        "restart_count": str(claim.attempt - 1),
        "submit_host": submitted.events[0].by.host,
    }
    return {name: value for key, value in values.items() if (name := names.pop(key, "")) and value}


def _dispatch_variables(record: Record, claim: Claimed, own_role: str) -> dict[str, str]:
    job, state = record.job, record.state
    ends = [attempt.end for attempt in state.attempts[: claim.attempt - 1] if attempt.end]
    deadline = min(filter(None, (claim.deadline, job.expiry(state.opened_at))), default=None)
    variables = {
        "DISPATCH_JOB_ID": record.id,
        "DISPATCH_ATTEMPT": str(claim.attempt),
        "DISPATCH_LAST_CAUSE": (ends[-1].ending.cause if ends else None) or NO_CAUSE,
        "DISPATCH_CHECKPOINT": job.checkpoint,
        "DISPATCH_DEADLINE": deadline and f"{deadline.timestamp():.0f}",
        "DISPATCH_DONE_FILE": str(record.paths.attempt(claim.attempt).done_file(own_role)),
        "DISPATCH_STOP_FILE": str(record.paths.attempt(claim.attempt).stop_file),
        "DISPATCH_RESULT_FILE": str(record.paths.attempt(claim.attempt).result),
        "DISPATCH_SWEEP_ID": job.member and job.member.sweep,
        "DISPATCH_SWEEP_INDEX": job.member and str(job.member.index),
        "DISPATCH_PACK_ID": claim.handle.id if job.is_packed else None,
        "DISPATCH_STOP_SIGNAL": job.resilience.stop_signal or "SIGTERM",
    }
    for index, role in enumerate(job.roles):
        hosts = map(job.host_name, claim.nodes[job.span(index)])
        variables[f"DISPATCH_HOSTS_{role.role.upper().replace('-', '_')}"] = ",".join(hosts)
    return {name: value for name, value in variables.items() if value}
