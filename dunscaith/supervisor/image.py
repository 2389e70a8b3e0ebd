"""The words that put a command inside its image."""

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
from dunscaith.spec.launch import WORKSPACE

if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# Where worker.sh and enter.sh are, inside an image.
SCRIPTS = "/.dunscaith"
# Under Pyxis the image is a step of its own, whose first process the scheduler signals. This one
# takes those signals, so that the command gets only the shim's. It also drops the ranks that Pyxis
# makes up for a PyTorch image.
SHIELD = 'trap : HUP INT TERM USR1 USR2; unset RANK LOCAL_RANK; "$@"; exit'


def entrance(
    host: Host,
    record: Record,
    claim: Claimed,
    part: int,
    scripts: Path,
    terminal: bool = False,
    lasting: bool = False,
    shared: bool = True,
) -> list[str]:
    """Return the words that enter the image, or nothing for a part that runs on the host.

    A `lasting` entrance can serve a later attempt. A `shared` one leads to the node's container.
    """
    job, containers = record.job, record.job.containers
    image = job.parts[part].image
    if containers is None or image is None:
        return []
    mounts = _mounts(record, containers, claim.attempt, scripts, lasting)
    work_dir = WORKSPACE if job.snapshot else job.work_dir
    if containers.runtime == "pyxis":
        role, name = part if len(job.parts) > 1 else None, _name(record, claim) if shared else None
        step = ExecStep(claim.handle, THIS_NODE, role, terminal, image, mounts, work_dir, name)
        argv = [*host.scheduler(record).exec_step(step)[0], "/bin/sh", "-c", SHIELD, "shield"]
    else:
        argv = [containers.program, "--silent", "exec", "--no-eval", f"--pwd={work_dir}"]
        argv += [containers.gpu_flag] * bool(job.parts[part].gpus_per_node)
        argv += [f"--mount={_spelt(mount)}" for mount in mounts]
        # Apptainer does not know Enroot's REGISTRY#IMAGE.
        argv.append(image.replace("#", "/", 1) if image.startswith("docker://") else image)
    return [*argv, "/bin/sh", f"{SCRIPTS}/enter.sh"]


def shared_container(host: Host, record: Record, claim: Claimed, scripts: Path) -> "Json | None":
    """Describe the container that a node's tasks share, for `node.container`."""
    if not (name := _name(record, claim)):
        return None
    step = ExecStep(claim.handle, THIS_NODE, image=record.job.image, container=name)
    return {
        "name": name,
        "create": [*host.scheduler(record).exec_step(step)[0], "/bin/sh", "-c", "true"],
        "visitors": entrance(host, record, claim, 0, scripts, shared=False),
    }


def _name(record: Record, claim: Claimed) -> str | None:
    """Name a Pyxis container for several tasks. One with no name Pyxis removes by itself."""
    job = record.job
    if not (job.containers and job.containers.runtime == "pyxis" and job.tasks_per_node > 1):
        return None
    # Enroot's directory may be one that the nodes share.
    return f"dunscaith-{claim.token}-{claim.restarts}-{job.revision}-{THIS_NODE}"


def _mounts(
    record: Record, containers: Containers, attempt: int, scripts: Path, lasting: bool
) -> tuple[Mount, ...]:
    job, paths = record.job, record.paths.attempt(attempt)
    in_place = [str(paths.directory.parent if lasting else paths.directory)]
    in_place += filter(None, [job.local_checkpoint])
    in_place += [job.log_home] if job.log_home and paths.logs.is_symlink() else []
    in_place += [] if job.snapshot or job.work_dir == "/" else [job.work_dir]
    mounts = [Mount(source=path, target=path) for path in dict.fromkeys(in_place)]
    mounts.append(Mount(source=str(scripts), target=SCRIPTS, read_only=True))
    if job.snapshot:
        mounts.append(Mount(source=str(record.snapshot), target=WORKSPACE, read_only=True))
    if containers.outputs:
        mounts.append(Mount(source=str(record.paths.outputs), target=containers.outputs))
    if job.roles:
        mounts.append(Mount(source=str(paths.hosts), target="/etc/hosts", read_only=True))
    # One that came after a mount inside it would hide that.
    return tuple(sorted((*mounts, *containers.mounts), key=lambda mount: mount.target.count("/")))


def _spelt(mount: Mount) -> str:
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}", *["ro"] * mount.read_only]
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
