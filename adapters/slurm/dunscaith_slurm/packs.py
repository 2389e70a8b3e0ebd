"""Sizes a pack by a site's nodes, and gives each member's step its share of one."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta

from dunscaith.adapter import Options, Pack, Request, Room
from dunscaith.errors import SchedulerError
from dunscaith_slurm import script, site
from dunscaith_slurm.batch.start import array_id
from dunscaith_slurm.hostlist import expand
from dunscaith_slurm.step_shape import NotAStepError, as_step
from dunscaith_slurm.stored import read_options

NODES_FORMAT = f"{site.NODES_FORMAT}|%Z"
# The supervisor ends a member at its limit. Slurm ends its step this much later, should that hang.
STEP_TIME_MARGIN = timedelta(minutes=10)
# Seconds for which a step waits for the one before it to be cleared away.
ROOM_TIMEOUT = 30
# A script's line that counts on a job of its own. A plain srun is run in place.
_USES_ITS_JOB = re.compile(
    r"^[^#\n]*(/srun\b|\b(srun\s+[-$\\\"']|(sbatch|scontrol|scancel|squeue|sacct|mpirun|mpiexec|pkill|killall)\b))",
    re.M,
)


def obstacle(member: Request) -> str | None:
    try:
        as_step(member)
    except NotAStepError as error:
        return str(error)
    return None


def wants_own_job(options: Options, text: str) -> bool:
    return read_options(options).exclusive or _USES_ITS_JOB.search(text) is not None


def room(
    member: Request, config: Mapping[str, str], partitions: list[site.Partition], nodes: str
) -> Room:
    """Return how many members fit the commonest of their nodes. `nodes` has `NODES_FORMAT`."""
    settings, rows = (
        read_options(member.options),
        [each.rpartition("|") for each in nodes.splitlines()],
    )
    table = "\n".join(row for row, _, _ in rows)
    usable = {*site.usable_nodes(member, partitions, table)}
    kinds = Counter(
        (*site.node_size(settings, row.split("|")), int(threads))
        for row, _, threads in rows
        if row.partition("|")[0] in usable and threads.isdecimal()
    )
    asked = max(settings.cpus_per_node or member.workers_per_node, member.tasks_per_node)
    if not kinds:
        return Room(per_node=1, nodes=1, cpus=asked, memory=member.memory)
    [((cpus, node_memory, gpus, threads), _)] = kinds.most_common(1)
    defaults = {
        **config,
        **{k: v for each in partitions[:1] for k, v in each.items() if v.isdecimal()},
    }
    memory = member.memory or _number(defaults, "DefMemPerNode")
    each = -(-asked // threads) * threads  # a step is given whole cores
    counts = [cpus // each, *([gpus // member.gpus_per_node] if member.gpus_per_node else [])]
    if settings.schedules_memory and (needed := memory or _number(defaults, "DefMemPerCPU") * each):
        counts.append(node_memory // needed)
    return Room(
        per_node=max(min(counts), 1),
        nodes=len(usable),
        cpus=each,
        memory=memory or None,
        node_memory=node_memory,
        longest=site.longest_time(partitions),
        has_memory_per_cpu=bool(_number(defaults, "DefMemPerCPU")),
    )


def member_srun(member: Request, pack: Pack, node: str, job: str) -> list[str]:
    """Return srun's argv for a member. `job` is the pack, by `scontrol --details show job`.

    What the member leaves to the site's defaults, it gets an equal share of.
    """
    settings, (cpus, memory) = read_options(member.options), _allocated(node, job)
    share = 1 if settings.cpus_per_node else max(cpus // pack.per_node // pack.cpus, 1)
    memory = member.memory or memory // pack.per_node
    limit = member.time_limit and script.minutes(member.time_limit + STEP_TIME_MARGIN)
    return [
        *(each for each in script.srun(member) if each not in script.SHARED_STEP),
        *("--exact", f"--immediate={ROOM_TIMEOUT}"),
        f"--cpus-per-task={max(pack.cpus * share // member.tasks_per_node, 1)}",
        *script.gpus(member.gpus_per_node, settings),
        *([f"--mem={memory}M"] if memory else []),
        *([f"--time={limit}"] if limit else []),
    ]


def member_variables(sweep: str, index: int, deadline: datetime | None) -> dict[str, str]:
    """Give a member an id of its own, since programs name their files by it and requeue it.

    The id is the same in every pack, and follows that of its array as a real task's would.
    """
    ends = {"SLURM_JOB_END_TIME": f"{deadline.timestamp():.0f}"} if deadline else {}
    number = str(array_id(sweep) + 1 + index)
    return {"SLURM_JOB_ID": number, "SLURM_JOBID": number, **ends}


def _allocated(node: str, job: str) -> tuple[int, int]:
    """Return the CPUs and the mebibytes that a job has on one node."""
    for nodes, ids, memory in re.findall(r"\sNodes=(\S+) CPU_IDs=([0-9,-]*) Mem=([0-9]+)", job):
        if node in expand(nodes):
            return len(expand(f"[{ids}]")), int(memory)
    raise SchedulerError(f"scontrol does not say what the job has on {node}")


def _number(fields: Mapping[str, str], key: str) -> int:
    return int(text) if (text := fields.get(key, "")).isdecimal() else 0
