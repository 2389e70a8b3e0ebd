"""The flags of `accelerate launch`, their checks against the job file, and the counts to add."""

from dunscaith.spec.launchers.parser import Call, Grammar, read_number
from dunscaith.spec.launchers.plan import (
    Conflicts,
    Counts,
    Launcher,
    LaunchPlan,
    backend_conflicts,
    node_count_conflicts,
    read_agent,
    refuse,
    rendezvous_conflicts,
)

_ENTRY_POINTS: dict[str, tuple[str, ...]] = {
    "accelerate": ("launch",),
    "accelerate.commands.accelerate_cli": ("launch",),
    "accelerate-launch": (),
    "accelerate.commands.launch": (),
}
# The flags of accelerate 1.16, and two switches that it has dropped.
GRAMMAR = Grammar(
    "accelerate",
    programs=_ENTRY_POINTS,
    modules=_ENTRY_POINTS,
    switches=frozenset(
        {
            *("cpu", "debug", "downcast_bf16", "dynamo_use_dynamic", "dynamo_use_fullgraph"),
            *("dynamo_use_regional_compilation", "enable_cpu_affinity", "help", "ipex", "module"),
            *("fp8_use_autocast_during_eval", "multi_gpu", "no_python", "no_tpu_cluster", "quiet"),
            *("same_network", "tpu", "tpu_cluster", "tpu_use_sudo", "use_deepspeed", "use_fsdp"),
            *("use_megatron_lm", "use_parallelism_config", "use_xpu"),
        }
    ),
    valued=frozenset(),
    aliases={"h": "help", "m": "module", "q": "quiet", "t": "tee"},
)

# With one of these flags, accelerate starts its workers through torchrun's agent.
_MODES = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
_WITHOUT_AGENT = ("cpu", "tpu", "tpu_cluster", "mpirun_hostfile")


def plan(call: Call, counts: Counts) -> LaunchPlan | None:
    """Add the job's counts to an accelerate command. Raise CommandError if they conflict.

    Return None where accelerate starts one child, which inherits the ranks of its task.
    """
    nodes, total = counts.nodes, read_number(call.value("num_processes"))
    has_one_child = total == 1 and not call.has(*_MODES, "config_file", "num_machines")
    if has_one_child or call.has(*_WITHOUT_AGENT):
        return None
    refuse(_conflicts(call, counts))
    workers = total // nodes if total else counts.workers
    if nodes * workers == 1:
        return None
    # The count in accelerate's config file stands, unless the command or the job file sets one.
    has_count = bool(total or counts.procs_per_node or (nodes > 1 and counts.gpus_per_node))
    added: dict[str, object] = {"num_machines": nodes}
    if has_count:
        added["num_processes"] = nodes * workers
    if nodes > 1:
        added["deepspeed_multinode_launcher"] = "standard"
    launcher = Launcher(
        "accelerate",
        call.start,
        config_file=call.value("config_file") or None,
        supplies_mode=not call.has(*_MODES),
        supplies_count=not has_count,
    )
    follows_gpus = not (total or counts.procs_per_node)
    return LaunchPlan(call.with_flags(added), 1, workers, read_agent(call), launcher, follows_gpus)


def _conflicts(call: Call, counts: Counts) -> Conflicts:
    nodes, procs = counts.nodes, counts.procs_per_node
    yield from node_count_conflicts(call, "num_machines", nodes)
    yield from rendezvous_conflicts(call, ("machine_rank", "main_process_ip"), nodes)
    if flag := call.find("num_processes"):
        if not (total := read_number(flag.value)) or total % nodes:
            yield flag.at, f"it counts the workers of all nodes; give it a multiple of {nodes}"
        elif procs and total != (expected := procs * nodes):
            yield flag.at, f"it contradicts procsPerNode, which makes {expected}; keep only one"
    if nodes == 1:
        return
    yield from backend_conflicts(call, nodes)
    if (flag := call.find("deepspeed_multinode_launcher")) and flag.value != "standard":
        yield flag.at, f"remove it, since dunscaith connects the {nodes} nodes itself"
    if (flag := call.find("main_process_port")) and not read_number(flag.value):
        yield flag.at, "remove it, since all nodes must agree on the port"
