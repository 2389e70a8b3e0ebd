"""The plan for starting a job's command, and the checks that all launchers share."""

from collections.abc import Iterable, Iterator

from dunscaith.frozen import frozen
from dunscaith.spec.launchers.parser import Call, CommandError, read_number

Conflicts = Iterator[tuple[int, str]]
"""The position in the command of each flag that contradicts the job file, and a remedy."""


@frozen
class Counts:
    """The job file's counts. 0 means that the key is not given."""

    nodes: int
    gpus_per_node: int
    procs_per_node: int

    @property
    def workers(self) -> int:
        return self.procs_per_node or self.gpus_per_node or 1


@frozen
class Torchrun:
    """What the shim must know of torchrun, or of another launcher that sets its workers' ranks."""

    # With --no-python, the position in the command of the workers' program.
    program_at: int | None
    # False where the workers have no command line, or torchrun takes their output.
    wraps_workers: bool
    restarts: bool
    c10d: bool


@frozen
class Launcher:
    """What the shim on each node must add to a command that runs accelerate or deepspeed."""

    name: str
    flags_at: int
    config_file: str | None = None
    # Whether to add --multi_gpu, and the number of workers. accelerate's config file outranks both.
    supplies_mode: bool = False
    supplies_count: bool = False


@frozen
class LaunchPlan:
    """How many tasks a node gets, and what each task runs."""

    command: tuple[str, ...]
    tasks_per_node: int
    # Only an estimate where torchrun is told to count the devices itself.
    workers_per_node: int
    torchrun: Torchrun | None
    launcher: Launcher | None = None
    # Nothing but gpusPerNode says how many workers the launcher starts.
    worker_for_each_gpu: bool = False


def read_agent(call: Call, program_at: int | None = None, wraps_workers: bool = False) -> Torchrun:
    """Read the flags that a launcher passes to torch's elastic agent."""
    restarts = bool(read_number(call.value("max_restarts")))
    return Torchrun(program_at, wraps_workers, restarts, c10d=call.value("rdzv_backend") == "c10d")


def refuse(conflicts: Conflicts) -> None:
    """Raise CommandError if there is any conflict."""
    if remedies := dict(conflicts):
        raise CommandError(remedies)


def node_count_conflicts(call: Call, name: str, nodes: int) -> Conflicts:
    if (flag := call.find(name)) and flag.value not in (str(nodes), "-1"):
        yield flag.at, f"it contradicts nodes, which is {nodes}; remove --{name}"


def rendezvous_conflicts(call: Call, names: Iterable[str], nodes: int) -> Conflicts:
    """In a job of several nodes, refuse these flags, which would connect the nodes by hand."""
    for name in names if nodes > 1 else ():
        if flag := call.find(name):
            spelt = call.grammar.spell(name)
            yield flag.at, f"remove {spelt}, since dunscaith connects the {nodes} nodes itself"


def backend_conflicts(call: Call, nodes: int) -> Conflicts:
    if nodes > 1 and (flag := call.find("rdzv_backend")) and flag.value not in ("static", "c10d"):
        spelt = call.grammar.spell(flag.name)
        yield flag.at, f"use the static or the c10d backend, or remove {spelt}"
