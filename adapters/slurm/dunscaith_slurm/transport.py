"""Reads the queue with squeue or with pyslurm. Both give the table of `tables.read_queue`."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from dunscaith.errors import SchedulerError
from dunscaith_slurm import tables
from dunscaith_slurm.commands import Commands

Transport = Callable[[Commands, int, str | None], str]

# The key under which a job's connection keeps the name of its transport.
VARIABLE = "DUNSCAITH_TRANSPORT"
READER = Path(__file__).with_name("pyslurm_reader.py")
REMEDY = "or remove transport from the settings"


def by_squeue(commands: Commands, uid: int, cluster: str | None) -> str:
    # By user, never by id: a purged id is an error, and a list of ids downloads every job.
    arguments = (f"--user={uid}", "--all", "--states=all", "-O", tables.QUEUE_FORMAT)
    return commands.ask("squeue", *arguments, cluster=cluster)


def by_pyslurm(commands: Commands, uid: int, cluster: str | None) -> str:
    if commands.cluster_flag(cluster):
        return by_squeue(commands, uid, cluster)  # pyslurm reaches only the local cluster
    answer = commands.run(sys.executable, "-P", str(READER), str(uid))
    if answer.code != 0:
        check_pyslurm(commands)
        raise SchedulerError(f"pyslurm failed: {answer.complaint}; mend it, {REMEDY}")
    return answer.out


def check_pyslurm(commands: Commands) -> None:
    """Raise SchedulerError unless pyslurm is installed and matches this release of Slurm."""
    from importlib.metadata import distributions

    slurm = _release(commands.ask("sinfo", "--version").rpartition("slurm")[2])
    found = next((_release(each.version) for each in distributions(name="pyslurm")), None)
    if found != slurm:
        problem = (
            f"{found} does not match this site's Slurm {slurm}" if found else "is not installed"
        )
        raise SchedulerError(f"pyslurm {problem}; run pip install 'pyslurm=={slurm}.*', {REMEDY}")


def _release(version: str) -> str:
    return ".".join(str(int(number)) for number in re.findall("[0-9]+", version)[:2])


TRANSPORTS: dict[str, Transport] = {"commands": by_squeue, "pyslurm": by_pyslurm}
