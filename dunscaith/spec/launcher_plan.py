"""Holds a call of `accelerate launch` or `deepspeed` against the file, and fills in its counts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dunscaith.spec.launchers import ACCELERATE, Call
from dunscaith.spec.torchrun import CommandError, read_number

# With one of these, accelerate starts its workers through torchrun's agent.
_MODES = frozenset({"multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm"})
_WITHOUT_AGENT = frozenset({"cpu", "tpu", "tpu_cluster", "mpirun_hostfile"})
# With one of these, deepspeed chooses its hosts and devices in its own way.
_OWN_HOSTS = (
    *("hostfile", "include", "exclude", "launcher", "force_multi", "autotuning"),
    *("elastic_training", "master_addr", "node_rank"),
)

Conflicts = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Counts:
    nodes: int
    gpus_per_node: int
    procs_per_node: int

    @property
    def workers(self) -> int:
        return self.procs_per_node or self.gpus_per_node or 1


@dataclass(frozen=True)
class Launcher:
    """What is left for each node to add to the command."""

    name: str
    flags_at: int
    config_file: str | None = None
    # Whether to start the workers of a kind, and of a number, unless the launcher knows better.
    supplies_mode: bool = False
    supplies_count: bool = False


@dataclass(frozen=True)
class Wired:
    command: tuple[str, ...]
    launcher: Launcher
    workers: int
    worker_for_each_gpu: bool


def wire(command: tuple[str, ...], call: Call, counts: Counts) -> Wired | None:
    """None where the launcher only passes its task's ranks on. Raises CommandError."""
    return (_accelerate if call.grammar is ACCELERATE else _deepspeed)(command, call, counts)


def _accelerate(command: tuple[str, ...], call: Call, counts: Counts) -> Wired | None:
    flags, nodes, own = call.flags, counts.nodes, read_number(call.value("num_processes"))
    has_mode = bool(_MODES & flags.keys())
    is_lone = own == 1 and not (has_mode or {"config_file", "num_machines"} & flags.keys())
    if is_lone or _WITHOUT_AGENT & flags.keys():
        return None
    _refuse(_accelerate_conflicts(call, counts))
    workers = own // nodes if own else counts.workers
    if nodes * workers == 1:
        return None
    # A config file's count is the launcher's own, unless the job file has more to say.
    is_settled = bool(own or counts.procs_per_node or (nodes > 1 and counts.gpus_per_node))
    added = {"num_machines": str(nodes)}
    added |= {"num_processes": str(nodes * workers)} if is_settled else {}
    added |= {"deepspeed_multinode_launcher": "standard"} if nodes > 1 else {}
    words = (f"--{name}={value}" for name, value in added.items() if name not in flags)
    config_file = call.value("config_file") or None
    launcher = Launcher("accelerate", call.start, config_file, not has_mode, not is_settled)
    command = (*command[: call.start], *words, *command[call.start :])
    return Wired(command, launcher, workers, not (own or counts.procs_per_node))


def _accelerate_conflicts(call: Call, counts: Counts) -> Conflicts:
    flags, nodes = call.flags, counts.nodes
    yield from _node_conflicts(call, nodes, "num_machines", ("machine_rank", "main_process_ip"))
    if flag := flags.get("num_processes"):
        total, each = read_number(flag.value), counts.procs_per_node
        if not total or total % nodes:
            yield flag.at, f"it counts the workers of all nodes; give it a multiple of {nodes}"
        elif each and total != each * nodes:
            yield flag.at, f"it contradicts procsPerNode, which makes {each * nodes}; keep only one"
    if nodes == 1:
        return
    if (flag := flags.get("rdzv_backend")) and flag.value not in ("static", "c10d"):
        yield flag.at, "use the static or the c10d backend, or remove --rdzv_backend"
    if (flag := flags.get("deepspeed_multinode_launcher")) and flag.value != "standard":
        yield flag.at, f"remove it, since dunscaith connects the {nodes} nodes itself"
    if (flag := flags.get("main_process_port")) and not read_number(flag.value):
        yield flag.at, "remove it, since all nodes must agree on the port"


def _deepspeed(command: tuple[str, ...], call: Call, counts: Counts) -> Wired:
    _refuse(_deepspeed_conflicts(call, counts))
    own = read_number(call.value("num_gpus")) or _included(call)
    is_counted = own or counts.nodes > 1 or counts.procs_per_node or counts.gpus_per_node
    supplies_count = bool(is_counted) and call.flags.keys().isdisjoint(_OWN_HOSTS)
    # Each node names its own devices, and deepspeed takes no count beside that.
    dropped = ("num_gpus", "num_nodes") if supplies_count else ()
    kept = tuple(word for at, word in enumerate(command) if call.words.get(at) not in dropped)
    launcher = Launcher("deepspeed", call.start, supplies_count=supplies_count)
    follows_gpus = supplies_count and not (own or counts.procs_per_node)
    return Wired(kept, launcher, own or counts.workers, follows_gpus)


def _deepspeed_conflicts(call: Call, counts: Counts) -> Conflicts:
    yield from _node_conflicts(call, counts.nodes, "num_nodes", _OWN_HOSTS)
    each = counts.procs_per_node
    for name, own in (
        ("num_gpus", read_number(call.value("num_gpus"))),
        ("include", _included(call)),
    ):
        if own and each not in (0, own):
            yield (
                call.flags[name].at,
                f"it contradicts procsPerNode, which is {each}; keep only one",
            )
    if (flag := call.flags.get("num_gpus")) and not (read_number(flag.value) or flag.value == "-1"):
        yield flag.at, "give it a number that is at least 1"


def _included(call: Call) -> int | None:
    """How many devices --include names on its one host."""
    match = re.fullmatch(r"[^:@]+:([0-9,]+)", call.value("include"))
    return len(set(match[1].split(","))) if match else None


def _node_conflicts(
    call: Call, nodes: int, count: str, one_node_only: tuple[str, ...]
) -> Conflicts:
    if (flag := call.flags.get(count)) and flag.value not in (str(nodes), "-1"):
        yield flag.at, f"it contradicts nodes, which is {nodes}; remove --{count}"
    for name in one_node_only if nodes > 1 else ():
        if flag := call.flags.get(name):
            yield flag.at, f"remove --{name}, since dunscaith connects the {nodes} nodes itself"


def _refuse(conflicts: Conflicts) -> None:
    if remedies := dict(conflicts):
        raise CommandError(remedies)
