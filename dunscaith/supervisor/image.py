"""Builds the argv that runs a command inside a container image, with Pyxis or Apptainer."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.adapter import ExecStep
from dunscaith.engine.host import Host
from dunscaith.node.protocol import THIS_NODE
from dunscaith.records.events import Claimed
from dunscaith.records.job import Containers, Mount
from dunscaith.records.record import Record
from dunscaith.records.training import ledger_of
from dunscaith.spec.launch import WORKSPACE
from dunscaith.supervisor.node_code import copy_code

if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# Where worker.sh and enter.sh are, inside an image.
SCRIPTS = "/.dunscaith"
# Under Pyxis the container is a job step of its own, whose first process the scheduler signals.
# This shell absorbs those signals, so that the command gets only the shim's. It also unsets the
# ranks that Pyxis makes up for a PyTorch image.
SHIELD = 'trap : HUP INT TERM USR1 USR2; unset RANK LOCAL_RANK; "$@"; exit'


def container_argv(
    host: Host,
    record: Record,
    claim: Claimed,
    part: int,
    scripts: Path,
    *,
    terminal: bool = False,
    all_attempts: bool = False,
    shared: bool = True,
) -> list[str]:
    """Return the argv to put before a part's command, which is empty if the part has no image.

    With `all_attempts` the mounts can serve a later attempt too. With `shared` the command joins
    the container that the node's tasks share, if there is one.
    """
    job, containers = record.job, record.job.containers
    image = job.parts[part].image
    if containers is None or image is None:
        return []
    mounts = _mounts(record, containers, claim.attempt, scripts, all_attempts)
    work_dir = WORKSPACE if job.snapshot else job.work_dir
    if containers.runtime == "pyxis":
        role = part if len(job.parts) > 1 else None
        name = _container_name(record, claim) if shared else None
        step = ExecStep(claim.handle, THIS_NODE, role, terminal, image, mounts, work_dir, name)
        argv = [*host.scheduler(record).exec_step(step)[0], "/bin/sh", "-c", SHIELD, "shield"]
    else:
        argv = [containers.program, "--silent", "exec", "--no-eval", f"--pwd={work_dir}"]
        if job.parts[part].gpus_per_node:
            argv.append(containers.gpu_flag)
        argv += [f"--mount={_apptainer_mount(mount)}" for mount in mounts]
        # Apptainer does not know Enroot's REGISTRY#IMAGE.
        argv.append(image.replace("#", "/", 1) if image.startswith("docker://") else image)
    return [*argv, "/bin/sh", f"{SCRIPTS}/enter.sh"]


def shared_container(host: Host, record: Record, claim: Claimed, scripts: Path) -> "Json | None":
    """Describe the container that a node's tasks share, for `node.container`."""
    if not (name := _container_name(record, claim)):
        return None
    step = ExecStep(claim.handle, THIS_NODE, image=record.job.image, container=name)
    return {
        "name": name,
        "create": [*host.scheduler(record).exec_step(step)[0], "/bin/sh", "-c", "true"],
        # The argv by which `dunscaith exec` enters the image, in a container of its own.
        "visitors": container_argv(host, record, claim, 0, scripts, shared=False),
    }


def _container_name(record: Record, claim: Claimed) -> str | None:
    """Name the Pyxis container that a node's tasks share, if a node has several tasks.

    A single task gets an unnamed container, which Pyxis removes by itself.
    """
    job = record.job
    if not (job.containers and job.containers.runtime == "pyxis" and job.tasks_per_node > 1):
        return None
    # The node is in the name, since Enroot's directory may be on a shared file system.
    return f"dunscaith-{claim.token}-{claim.restarts}-{job.revision}-{THIS_NODE}"


def _mounts(
    record: Record, containers: Containers, attempt: int, scripts: Path, all_attempts: bool
) -> tuple[Mount, ...]:
    job, paths = record.job, record.paths.attempt(attempt)
    same_path = [str(paths.directory.parent if all_attempts else paths.directory)]
    if job.resilience.hooks:
        same_path += [str(copy_code(record).hooks.parent), str(ledger_of(record))]
    if job.local_checkpoint:
        same_path.append(job.local_checkpoint)
    if job.log_home and paths.logs.is_symlink():
        same_path.append(job.log_home)
    if not job.snapshot and job.work_dir != "/":
        same_path.append(job.work_dir)
    mounts = [Mount(source=path, target=path) for path in dict.fromkeys(same_path)]
    mounts.append(Mount(source=str(scripts), target=SCRIPTS, read_only=True))
    if job.snapshot:
        mounts.append(Mount(source=str(record.snapshot), target=WORKSPACE, read_only=True))
    if containers.outputs:
        mounts.append(Mount(source=str(record.paths.outputs), target=containers.outputs))
    if job.roles:
        mounts.append(Mount(source=str(paths.hosts), target="/etc/hosts", read_only=True))
    # Parents go first, since a later mount hides any earlier mount below it.
    return tuple(sorted((*mounts, *containers.mounts), key=lambda mount: mount.target.count("/")))


def _apptainer_mount(mount: Mount) -> str:
    """Format a mount as the line of CSV that Apptainer's --mount takes."""
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}"]
    if mount.read_only:
        fields.append("ro")
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
