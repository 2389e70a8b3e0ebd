"""deepspeed's flags, their checks against the job file, and the counts that the shim takes over."""

import re

from dunscaith.spec.launchers.parser import Call, Grammar, read_number
from dunscaith.spec.launchers.plan import (
    Conflicts,
    Counts,
    Launcher,
    LaunchPlan,
    node_count_conflicts,
    read_agent,
    refuse,
    rendezvous_conflicts,
)

_ENTRY_POINTS = dict.fromkeys(("deepspeed", "deepspeed.pt", "ds", "deepspeed.launcher.runner"), ())
# The flags of DeepSpeed 0.20, and those of its elastic training, which it has dropped.
GRAMMAR = Grammar(
    "deepspeed",
    programs=_ENTRY_POINTS,
    modules=_ENTRY_POINTS,
    switches=frozenset(
        {
            *("bind_cores_to_rank", "elastic_training", "force_multi", "help", "module"),
            *("no_local_rank", "no_python", "no_ssh", "no_ssh_check", "quiet", "save_pid"),
        }
    ),
    valued=frozenset(
        {
            *("autotuning", "bind_core_list", "enable_each_rank_log", "exclude", "hostfile"),
            *("include", "launcher", "launcher_args", "log_level", "master_addr", "master_port"),
            *("max_elastic_nodes", "min_elastic_nodes", "node_rank", "num_accelerators"),
            *("num_gpus", "num_nodes", "ssh_port", "venv_script"),
        }
    ),
    aliases={"h": "help", "H": "hostfile", "i": "include", "e": "exclude", "q": "quiet"}
    | {"num_accelerators": "num_gpus"},
)

# With one of these flags, deepspeed chooses its hosts and devices itself.
_OWN_HOSTS = (
    *("hostfile", "include", "exclude", "launcher", "force_multi", "autotuning"),
    *("elastic_training", "master_addr", "node_rank"),
)


def plan(call: Call, counts: Counts) -> LaunchPlan:
    """Plan a deepspeed command. Raise CommandError if its flags contradict the job's counts."""
    refuse(_conflicts(call, counts))
    devices = read_number(call.value("num_gpus")) or _included_devices(call)
    has_count = devices or counts.nodes > 1 or counts.procs_per_node or counts.gpus_per_node
    supplies_count = bool(has_count) and not call.has(*_OWN_HOSTS)
    # The shim names each node's devices, and deepspeed takes no count beside that.
    replaced = ("num_gpus", "num_nodes") if supplies_count else ()
    dropped = {at for flag in call.flags if flag.name in replaced for at in flag.span}
    command = tuple(argument for at, argument in enumerate(call.argv) if at not in dropped)
    launcher = Launcher("deepspeed", call.start, supplies_count=supplies_count)
    workers = devices or counts.workers
    follows_gpus = supplies_count and not (devices or counts.procs_per_node)
    return LaunchPlan(command, 1, workers, read_agent(call), launcher, follows_gpus)


def _conflicts(call: Call, counts: Counts) -> Conflicts:
    yield from node_count_conflicts(call, "num_nodes", counts.nodes)
    yield from rendezvous_conflicts(call, _OWN_HOSTS, counts.nodes)
    procs, gpus = counts.procs_per_node, read_number(call.value("num_gpus"))
    for name, devices in (("num_gpus", gpus), ("include", _included_devices(call))):
        if (flag := call.find(name)) and devices and procs not in (0, devices):
            yield flag.at, f"it contradicts procsPerNode, which is {procs}; keep only one"
    if (flag := call.find("num_gpus")) and not (gpus or flag.value == "-1"):
        yield flag.at, "give it a number that is at least 1"


def _included_devices(call: Call) -> int | None:
    """Count the devices that --include names, if it names those of a single host."""
    match = re.fullmatch(r"[^:@]+:([0-9,]+)", call.value("include"))
    return len(set(match[1].split(","))) if match else None
