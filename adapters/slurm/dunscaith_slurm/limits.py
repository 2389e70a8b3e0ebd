"""Reads from sacctmgr how many jobs a user may have, and how large and long each may be.

sbatch accepts a job that is over these limits, even as a test, and it then never starts.
"""

from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import Request, Room
from dunscaith_slurm import site
from dunscaith_slurm.admission import amounts
from dunscaith_slurm.stored import read_options

# Both end in the same kinds of column: three counts of jobs, a time, and resources.
ASSOCIATIONS_FORMAT = (
    "Cluster,DefaultAccount,Account,Partition,DefaultQOS,QOS,"
    "MaxJobs,MaxSubmit,GrpJobs,MaxWall,MaxTRES,GrpTRES"
)
QOS_FORMAT = "Name,MaxJobsPU,MaxSubmitPU,GrpJobs,MaxWall,MaxTRES,MaxTRESPU,GrpTRES"


def within_limits(
    room: Room,
    member: Request,
    cluster: str,
    partitions: list[site.Partition],
    associations: str,
    qos: str,
) -> Room:
    """Narrow a room by the strictest limits of the member's association and QOS."""
    settings, names = read_options(member.options), [each["PartitionName"] for each in partitions]
    own = [
        row
        for row in _rows(associations, ASSOCIATIONS_FORMAT)
        if row[0] == cluster and row[2] == (settings.account or row[1]) and row[3] in ("", *names)
    ]
    chosen = {settings.qos or row[4] or (row[5] if "," not in row[5] else "normal") for row in own}
    chosen.update(each.get("QoS", "") for each in partitions)
    limits = [row[6:] for row in own]
    limits += [row[1:] for row in _rows(qos, QOS_FORMAT) if row[0] in chosen]
    jobs = [int(each) for row in limits for each in row[:3] if each.isdecimal()]
    minutes = filter(None, (site.read_minutes(row[3]) for row in limits))
    longest = [*(timedelta(minutes=each) for each in minutes), *filter(None, [room.longest])]
    needs = {"cpu": room.cpus, "mem": room.memory or 0, "node": 1 / room.per_node}
    for name in ("gres/gpu", f"gres/gpu:{settings.gpu_type}"):
        needs[name] = member.gpus_per_node
    counts = [
        max(round(most / needs[kind], 6) // 1, 1)
        for text in (each for row in limits for each in row[4:])
        for kind, most in amounts(text).items()
        if needs.get(kind)
    ]
    return replace(
        room,
        jobs=min(jobs, default=None),
        per_job=int(min(counts)) if counts else None,
        longest=min(longest, default=None),
    )


def _rows(text: str, columns: str) -> list[list[str]]:
    return [line.split("|") for line in text.splitlines() if line.count("|") == columns.count(",")]
