"""The `slurm` extension of the job file, and the `slurm` section of the settings."""

import re
from collections.abc import Mapping
from functools import partial
from signal import NSIG, Signals
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt

from dunscaith.spec.duration import Duration
from dunscaith.spec.model import NOTHING_IS_NONE, Line, Model, PositiveCount
from dunscaith.spec.resources import HIGHEST_PRIORITY
from dunscaith.spec.size import Memory
from dunscaith_slurm import hostlist

_LONG_OPTION = re.compile(r"--([a-z][a-z0-9_-]*)(=.*)?")
MOST_EXCLUDED = 65536
_LARGEST_NICE = 2147483645

# The options that may not be passed, each with the key to use where there is one.
_ALWAYS_RESERVED: dict[str, str | None] = {
    "chdir": "workDir",
    "error": None,
    "export": "env",
    "help": None,
    "input": None,
    "job-name": "name",
    "nodes": "nodes",
    "ntasks": "procsPerNode",
    "ntasks-per-node": "procsPerNode",
    "output": None,
    "quiet": None,
    "tasks-per-node": "procsPerNode",
    "test-only": None,
    "usage": None,
    "version": None,
}
_SBATCH_RESERVED = _ALWAYS_RESERVED | {
    "account": "account",
    "array": None,
    "clusters": "cluster",
    "constraint": "constraint",
    "cpus-per-task": "cpusPerNode",
    "exclude": "exclude",
    "exclusive": "exclusive",
    "export-file": "env",
    "get-user-env": None,
    "gpus-per-node": "gpusPerNode",
    "hold": None,
    "mem": "memory",
    "nice": "nice",
    "no-kill": None,
    "no-requeue": None,
    "open-mode": None,
    "parsable": None,
    "partition": "partition",
    "qos": "qos",
    "requeue": None,
    "reservation": "reservation",
    "signal": "stopSignal",
    "time": "timeLimit",
    "wait": None,
    "wrap": "command",
}
_SRUN_RESERVED = _ALWAYS_RESERVED | {
    "distribution": None,
    "het-group": None,
    "jobid": None,
    "kill-on-bad-exit": None,
    "label": None,
    "multi-prog": None,
    "nodefile": None,
    "nodelist": None,
    "pty": None,
}

# The options that only `directives` takes, or that mean more there than in `sbatchArgs`.
DIRECTIVES = (
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"),
    *("output", "error", "input", "open-mode", "signal", "export", "get-user-env"),
    *("time", "no-kill"),
)
# Slurm would compare the names of its own jobs, which dunscaith makes unique.
SINGLETON = "--dependency=singleton"
# The value of --signal: its flags, the signal's name or number, and the seconds before the limit.
SIGNAL = re.compile(r"(?i)(?:([BR]{1,2}):)?(?:SIG)?([a-z]+[12]?|[0-9]{1,2})(?:@([0-9]{1,5}))?")

# --gpus is an option of its own, not short for --gpus-per-node, and the `exclusive` key has no
# way to say --exclusive=user.
_ALLOWED = ("--gpus=", "--exclusive=")


def _long_option(reserved: Mapping[str, str | None], argument: str) -> str:
    """Validate an item of `sbatchArgs` or `srunArgs`, and refuse an option that is reserved."""
    match = _LONG_OPTION.fullmatch(argument)
    if not match:
        raise ValueError("write each item as one whole long option, --name or --name=value")
    # getopt takes any unambiguous abbreviation, and an exact name before a longer one.
    meant = min((name for name in reserved if name.startswith(match[1])), key=len, default=None)
    if meant is None or argument.startswith(_ALLOWED):
        return argument
    if meant == "mem" and re.fullmatch("=0+[KMGT]?", match[2] or "", re.IGNORECASE):
        raise ValueError("write memory: all, which asks for all of a node's memory")
    if key := reserved[meant]:
        raise ValueError(f"use the {key} key instead of --{meant}")
    raise ValueError(f"remove it, since dunscaith must be the one to control --{meant}")


def _directive(argument: str) -> str:
    match = _LONG_OPTION.fullmatch(argument)
    if not match or not (match[1] in DIRECTIVES or argument == SINGLETON):
        raise ValueError(f"write one of these as --name=value: {', '.join(DIRECTIVES)}")
    if match[1] == "signal":
        found = SIGNAL.fullmatch((match[2] or "")[1:])
        name = found[2].upper() if found else ""
        if not (0 < int(name) < NSIG if name.isdecimal() else f"SIG{name}" in Signals.__members__):
            raise ValueError("write a signal and the seconds before the limit, such as B:USR1@120")
    return argument


def _hosts(text: str) -> str:
    if not hostlist.LIST.fullmatch(text):
        raise ValueError('write a node\'s name or a quoted range, such as "gpu[01-04,07]"')
    return text


def _check_host_count(lists: tuple[str, ...]) -> tuple[str, ...]:
    if sum(map(hostlist.count, lists)) > MOST_EXCLUDED:
        raise ValueError(f"name at most {MOST_EXCLUDED:,} nodes")
    return lists


def _one_cluster(name: str) -> str:
    if name == "all" or not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("write one cluster's name, since every attempt goes to the same")
    return name


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_commas(value: object) -> object:
    """Join a list of partitions with commas, as Slurm writes it."""
    if not isinstance(value, list | tuple):
        return value
    if not value or not all(isinstance(each, str) and each.strip() for each in value):
        raise ValueError("list the names of one or more partitions, such as [gpu, backfill]")
    return ",".join(value)


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("write only a variable's name, such as PROJECT")
    return name


def _priority(text: str) -> str:
    if text not in map(str, range(1, HIGHEST_PRIORITY + 1)):
        raise ValueError(f"write a priority from 1 to {HIGHEST_PRIORITY}")
    return text


_Hosts = Annotated[Line, AfterValidator(_hosts)]
_Names = Annotated[tuple[Line, ...], Field(min_length=1)]
_SbatchOption = Annotated[Line, AfterValidator(partial(_long_option, _SBATCH_RESERVED))]
_SrunOption = Annotated[Line, AfterValidator(partial(_long_option, _SRUN_RESERVED))]


class SlurmOptions(Model):
    cluster: Annotated[Line, AfterValidator(_one_cluster)] | None = None
    partition: Annotated[Line | None, BeforeValidator(_with_commas, _Names | Line | None)] = None
    min_time: Annotated[Duration | None, NOTHING_IS_NONE] = None
    account: Line | None = None
    qos: Line | None = None
    reservation: Line | None = None
    constraint: Line | None = None
    gpu_type: Line | None = None
    exclude: Annotated[
        tuple[_Hosts, ...],
        BeforeValidator(_one_or_more, tuple[Line, ...] | Line),
        AfterValidator(_check_host_count),
    ] = ()
    cpus_per_node: PositiveCount | None = None
    memory: Memory | None = None
    exclusive: StrictBool = False
    nice: Annotated[StrictInt, Field(ge=-_LARGEST_NICE, le=_LARGEST_NICE)] | None = None
    sbatch_args: tuple[_SbatchOption, ...] = ()
    srun_args: tuple[_SrunOption, ...] = ()
    directives: tuple[Annotated[Line, AfterValidator(_directive)], ...] = ()


class SlurmSettings(SlurmOptions):
    """Defaults for the extension, and the facts of the site that no job file states."""

    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    follow_up_partition: Line | None = None
    priority_qos: Mapping[Annotated[str, AfterValidator(_priority)], Line] = {}
    schedules_memory: StrictBool = True
    keep_env: tuple[Annotated[Line, AfterValidator(_variable)], ...] = ()

    def overlaid(self, other: Model) -> Self:
        """Leave out the defaults that would replace what a script asks for in other words."""
        own = other if isinstance(other, SlurmOptions) and other.directives else None
        if own is None:
            return super().overlaid(other)
        cleared: dict[str, object] = {"srun_args": ()}
        if any(each.startswith("--cpus-per-") for each in own.directives):
            cleared["cpus_per_node"] = None
        if any(each.startswith("--mem-per-") for each in own.sbatch_args):
            cleared["memory"] = None
        return Model.overlaid(self.model_copy(update=cleared), other)
