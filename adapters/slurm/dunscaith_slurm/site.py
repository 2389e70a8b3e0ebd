"""Parses what scontrol and sinfo say of the cluster, and checks a request against that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from dunscaith.adapter import RLIMITS, Request, Run, Size, Survey
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Sign
from dunscaith.spec.words import Cause
from dunscaith_slurm.hostlist import expand
from dunscaith_slurm.script import FOLLOW_UP_MINUTES, min_minutes, minutes
from dunscaith_slurm.stored import StoredOptions, read_options

NODES_FORMAT = "%N|%P|%T|%c|%m|%G|%f"
DRAINS_FORMAT = "%N|%H|%E"
UNUSABLE = re.compile(r"^down|drain|fail|future|inval|maint|unknown|\*")
# Seconds between the cancel and the drain that one failed prolog causes.
PROLOG_LAG = 10
_NAMED_NODES = re.compile(r"--node([lf])\w*=(.*)")
_ASK_FOR_FEWER = "lower nodes or choose another partition"

Partition = Mapping[str, str]


def read_config(text: str) -> dict[str, str]:
    config = dict(re.findall(r"^(\w+) *= (.*?) *$", text, re.MULTILINE))
    if "ClusterName" not in config:
        raise SchedulerError("scontrol printed no configuration")
    return config


def survey(config: Mapping[str, str]) -> Survey:
    by_cgroup = config.get("ConstrainRAMSpace") == "yes" and "cgroup" in config.get(
        "TaskPlugin", ""
    )
    by_polling = "overmemorykill" in config.get("JobAcctGatherParams", "").lower()
    return Survey(
        cluster=config["ClusterName"],
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        memory_enforced=by_cgroup or by_polling,
        kill_wait=max(int(config.get("KillWait", "30").split()[0]), 5),
        version=config.get("SLURM_VERSION", ""),
        options={"schedulesMemory": "MEMORY" in config.get("SelectTypeParameters", "").upper()},
        # With pgid it signals the shim's process group, and the command has one of its own.
        signals_every_process=not re.search("cgroup|pgid", config.get("ProctrackType", ""))
        or config.get("SignalChildrenProcesses") == "yes",
        takeover_obstacle="this cluster manages a job's steps on its first node (enable_stepmgr)"
        if "enable_stepmgr" in config.get("SlurmctldParameters", "").lower()
        else None,
    )


def has_filter(config: Mapping[str, str]) -> bool:
    """Tell whether the site has a plugin that can change or refuse what a job asks for."""
    return any(_is_set(config.get(key)) for key in ("JobSubmitPlugins", "CliFilterPlugins"))


def enforces_limits(config: Mapping[str, str]) -> bool:
    return "limits" in config.get("AccountingStorageEnforce", "")


def propagated_rlimits(config: Mapping[str, str], settings: StoredOptions) -> set[str]:
    """Return the resource limits that reach a task, which both sbatch and srun must pass on."""

    def listed(text: str | None) -> set[str]:
        names = (text or "").upper().replace("RLIMIT_", "").split(",")
        return {name for name in RLIMITS if name in names or "ALL" in names}

    def passed(arguments: Sequence[str]) -> set[str]:
        own = [each.partition("=")[2] or "ALL" for each in arguments if each.startswith("--prop")]
        if own:
            return listed(own[-1])
        if _is_set(exceptions := config.get("PropagateResourceLimitsExcept")):
            return set(RLIMITS) - listed(exceptions)
        return listed(config.get("PropagateResourceLimits", "ALL"))

    return passed(settings.sbatch_args) & passed(settings.srun_args)


def _is_set(value: str | None) -> bool:
    return value not in (None, "", "(null)", "N/A")


def read_partitions(text: str) -> list[Partition]:
    lines = [line for line in text.splitlines() if line.startswith("PartitionName=")]
    return list(map(read_fields, lines))


def read_fields(line: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", line))


def named(names: str | None, partitions: list[Partition]) -> list[Partition]:
    """Return the partitions in a comma-separated list, or the default partition for no list."""
    if not names:
        return [each for each in partitions if each.get("Default") == "YES"]
    by_name = {each["PartitionName"]: each for each in partitions}
    return [by_name[name] for name in names.split(",") if name in by_name]


def obstacle(request: Request, partitions: list[Partition]) -> str | None:
    """Return why Slurm would accept a request and leave it pending for ever in every partition."""
    settings = read_options(request.options)
    if request.time_limit and min_minutes(request) > minutes(request.time_limit):
        return "minTime is longer than timeLimit; lower it, or remove it"
    reasons = [next(_broken_limits(request, settings, partition), None) for partition in partitions]
    return reasons[0] if reasons and all(reasons) else None


def follow_up_obstacle(request: Request, partition: Partition) -> str | None:
    """Return the partition's limit that would keep a follow-up job from starting.

    `sbatch --test-only` overlooks MaxTime, and in Slurm 26.05 MinNodes too.
    """
    where, longest = f"partition {partition['PartitionName']}", _max_minutes(partition)
    if request.size < Size.ALL_NODES and (least := _number(partition.get("MinNodes", ""))) > 1:
        return f"{where} requires {least} nodes"
    if request.size < Size.ONE_NODE and longest is not None and longest < FOLLOW_UP_MINUTES:
        return f"{where} allows at most {longest} minutes"
    return None


def longest_time(partitions: list[Partition]) -> timedelta | None:
    limits = [_max_minutes(each) for each in partitions]
    return timedelta(minutes=max(filter(None, limits))) if limits and all(limits) else None


def gives_whole_nodes(partition: Partition, cpus: int) -> bool:
    """Tell whether a partition allocates whole nodes.

    `cpus` is what a job that asked for one CPU was given. A single core can have two.
    """
    each = _number(partition.get("TotalCPUs", "")) // max(
        _number(partition.get("TotalNodes", "")), 1
    )
    return partition.get("OverSubscribe") == "EXCLUSIVE" or cpus >= max(each, 3)


def qos_names(job: Mapping[str, str], partitions: list[Partition]) -> list[str]:
    """Return the QOS that apply to a job, the partition's first.

    A job that names several partitions is bound by their QOS only if all have the same.
    """
    own = [each.get("QoS") for each in named(job.get("Partition"), partitions)]
    shared = own if len(set(own)) == 1 else []
    return [name for name in (*shared, job.get("QOS")) if name and _is_set(name)]


def _max_minutes(partition: Partition) -> int | None:
    return read_minutes(partition.get("MaxTime", ""))


def read_minutes(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    if found is None:
        return None
    days, hours, rest = map(int, found.groups("0"))
    return (days * 24 + hours) * 60 + rest


def _broken_limits(
    request: Request, settings: StoredOptions, partition: Partition
) -> Iterator[str]:
    """Yield each limit of a partition that a request breaks."""
    where = f"partition {partition['PartitionName']}"
    # Roles start only where each can have nodes of its own. MaxNodes and MinNodes are for each.
    counts = (
        [request.pack.nodes] if request.pack else [p.nodes + p.spare_nodes for p in request.parts]
    )

    def asked(count: int) -> str:
        spares = ", spares included," if request.spare_nodes else ""
        return f"the job asks for {count} nodes{spares}"

    excluded = {name for hosts in settings.exclude for name in expand(hosts)}
    members = expand(partition.get("Nodes", ""))
    if members and (count := sum(counts)) > (total := len(set(members) - excluded)):
        left = " that are not excluded" if total < len(members) else ""
        yield f"{asked(count)} and {where} has {total}{left}; {_ASK_FOR_FEWER}"
    cpus = sum(map(_cpus, request.parts))
    if (most := partition.get("TotalCPUs", "")).isdecimal() and cpus > int(most):
        yield f"the job asks for {cpus} CPUs and {where} has {most}; ask for fewer on each node"
    if settings.qos:
        return  # a QOS can lift the limits below
    if (most := partition.get("MaxNodes", "")).isdecimal() and (count := max(counts)) > int(most):
        yield f"{asked(count)} and {where} allows {most}; {_ASK_FOR_FEWER}"
    if (least := partition.get("MinNodes", "")).isdecimal() and (count := min(counts)) < int(least):
        yield f"{asked(count)} and {where} requires {least}; choose another partition"
    if (longest := _max_minutes(partition)) is not None and min_minutes(request) > longest:
        key = "timeLimit" if min_minutes(request) == minutes(request.time_limit) else "minTime"
        limit = f"{longest // 60}h{longest % 60}m".removeprefix("0h").replace("h0m", "h")
        yield (
            f"{key} is longer than the {limit} that {where} allows; lower it and add a "
            "rule for time-limit, or choose another partition"
        )


def _cpus(request: Request) -> int:
    each = read_options(request.options).cpus_per_node or request.workers_per_node
    return each * (request.nodes + request.spare_nodes)


def prolog_signs(run: Run, text: str) -> tuple[Sign, ...]:
    """Return a sign for each of a run's nodes that a failed prolog drained as the run ended.

    For a job that may not be requeued, Slurm itself reports only that root cancelled it.
    """
    return tuple(
        Sign(
            cause=Cause.LAUNCH_FAILED,
            detail=f"Slurm drained {node}: {reason}",
            node=node,
            explains_cancel=True,
        )
        for node, at, reason in re.findall(r"^(\S+)\|([0-9]+)\|(Prolog.*?) *$", text, re.MULTILINE)
        if node in run.nodes and run.end and abs(int(at) - run.end.timestamp()) <= PROLOG_LAG
    )


def usable_nodes(request: Request, partitions: list[Partition], text: str) -> list[str]:
    settings, names = read_options(request.options), [each["PartitionName"] for each in partitions]
    excluded = {name for hosts in settings.exclude for name in expand(hosts)}
    # A node that the job names cannot be traded for another, and a file may name any.
    for named in filter(None, map(_NAMED_NODES.fullmatch, settings.sbatch_args)):
        if named[1] == "f" or not expand(named[2]):
            return []
        excluded.update(expand(named[2]))
    rows = _node_rows(text)
    inside = (row for row in rows if row[1].rstrip("*") in names and row[0] not in excluded)
    up = (row for row in inside if not UNUSABLE.search(row[2]))
    return list(dict.fromkeys(row[0] for row in up if _suits(request, settings, row)))


def has_suitable_node_down(request: Request, text: str) -> bool:
    down = (row for row in _node_rows(text) if UNUSABLE.search(row[2]))
    return any(_suits(request, read_options(request.options), row) for row in down)


def features(text: str) -> list[str]:
    rows = _node_rows(text)
    return list(
        dict.fromkeys(filter(_is_set, (each for row in rows for each in row[6].split(","))))
    )


def _node_rows(text: str) -> list[list[str]]:
    return [line.split("|") for line in text.splitlines() if line.count("|") == 6]


def node_size(settings: StoredOptions, row: list[str]) -> tuple[int, int, int]:
    """Return the CPUs, mebibytes and suitable GPUs of a node, given as a row of `NODES_FORMAT`."""
    *_, cpus, memory, gres, _ = row
    kind = re.escape(settings.gpu_type) + ":" if settings.gpu_type else r"(?:[^:,(]+:)?"
    gpus = sum(map(int, re.findall(rf"gpu:{kind}(\d+)(?:[,(]|$)", gres)))
    return _number(cpus), _number(memory), gpus


def _suits(request: Request, settings: StoredOptions, row: list[str]) -> bool:
    """Tell whether a node, given as a row of `NODES_FORMAT`, has what a request needs."""
    (cpus, memory, gpus), features = node_size(settings, row), row[-1]
    wanted = re.findall(r"[\w.-]+", settings.constraint or "")
    enough = any if "|" in (settings.constraint or "") else all
    return (
        cpus >= (settings.cpus_per_node or request.workers_per_node)
        and memory >= (request.memory or 0)
        and (gpus >= request.gpus_per_node or settings.gpu_request == "none")
        and enough(feature in features.split(",") for feature in wanted)
    )


def _number(text: str) -> int:
    return int(re.sub(r"\D", "", text) or 0)
