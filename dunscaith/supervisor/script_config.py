"""Builds the configs of a batch job's shims: the script's own, and the monitors'.

`node.batch` says what those processes do.
"""

import os
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.adapter import ScriptJob
from dunscaith.engine.host import Host
from dunscaith.engine.observing.stop_race import signals_every_process
from dunscaith.errors import SchedulerError
from dunscaith.node.shell import SHELL
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.job import Script
from dunscaith.supervisor.node_code import RELAY, copy_code

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# The position of the script's config among an attempt's, after that of the job's only part.
SCRIPT_PART = 1


def batch_configs(
    host: Host, record: Record, claim: Claimed, base: "Config"
) -> tuple["Config", "Config"]:
    """Return the monitors' config and the script's, and write the files that the script needs."""
    job, adapter = record.job, host.adapter(record.job.adapter)
    stored = record.read_revised(record.paths.script, job) if job.launch.script else {}
    start = adapter.script_start(
        ScriptJob(
            options=job.options,
            environ=dict(os.environ),
            connection=record.read_private(record.paths.connection),
            inherited=base["inherited"],
            given=base["given"],
            sweep=job.member.sweep if job.member else "",
            is_packed=job.is_packed,
            node=claim.supervisor_node,
            path=stored.get("path", ""),
        )
    )
    is_for_all = False
    with suppress(SchedulerError):
        is_for_all = signals_every_process(host, record)
    steps = {
        **start.steps,
        "config": str(record.paths.task_config(claim.attempt, SCRIPT_PART)),
        "socket": f"dunscaith-{sha256(base['secret'].encode()).hexdigest()[:16]}",
        "signalsEveryProcess": is_for_all,
    }
    inherited = {k: v for k, v in base["inherited"].items() if not adapter.owns_variable(k)}
    monitors: Config = {**base, "inherited": inherited, "firstNode": 1, "steps": steps}
    if job.is_packed:  # only the script's own step has the member's GPUs
        monitors["healthCheck"] = []
    relay, directory = copy_code(record).scripts / RELAY, record.paths.attempt(claim.attempt).relays
    programs = [*filter(None, map(start.steps.get, ("program", "submitter"))), *start.rewrites]
    variables = {"PYTHONUNBUFFERED": "1", **start.variables}
    if shutil.which("ssh", path=variables.get("PATH")):
        programs.append("ssh")
    _link_relays(record, directory, relay, list(map(str, programs)))
    variables["PATH"] = f"{directory}:{variables.get('PATH', os.defpath)}"
    command = _command(record, base["command"], stored.get("text", ""))
    script: Config = {
        **base,
        "command": command,
        "healthCheck": base["healthCheck"] if job.is_packed else [],
        "inherited": variables,
        "given": {name: variables[name] for name in base["given"] if name in variables},
        "steps": steps,
        "script": {
            "fromStep": dict(start.from_step),
            "files": dict(start.files),
            # Unlike Slurm after a requeue, a later attempt keeps the output of the earlier ones.
            "appends": start.appends or claim.attempt > 1,
            "chained": str(record.paths.attempt(claim.attempt).chained),
            "ownFiles": _own_files(record, command, stored.get("path", "")),
            "nodes": list(claim.nodes),
            "relays": str(directory),
            "relay": str(relay),
            "rewrites": dict(start.rewrites),
        },
    }
    return monitors, script


def _command(record: Record, command: list[str], text: str) -> list[str]:
    """Return the command, with the stored script's interpreter and file in place of its name."""
    if command[0] != record.job.launch.script:
        return command
    path = record.paths.script_file
    record.disk.write(path, text.encode(errors="surrogateescape"), 0o700)
    return [*Script(text, str(path)).interpreter, str(path), *command[1:]]


def _own_files(record: Record, command: list[str], path: str) -> list[str]:
    """List the files by which the script could submit itself."""
    if record.job.launch.script:
        return [str(record.paths.script_file), path]
    named = [each for each in command if not (SHELL.fullmatch(each) or each.startswith("-"))]
    return [os.path.join(record.job.work_dir, each) for each in named[:1]]


def _link_relays(record: Record, directory: Path, relay: Path, programs: list[str]) -> None:
    record.make_directory(directory)
    for name in programs:
        with suppress(FileExistsError):
            (directory / name).symlink_to(relay)
