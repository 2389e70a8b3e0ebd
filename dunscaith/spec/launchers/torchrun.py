"""torchrun's flags, their checks against the job file, and the counts that are added to them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dunscaith.spec.launchers.parser import (
    Call,
    CommandError,
    Grammar,
    is_python,
    parse,
    read_number,
)
from dunscaith.spec.launchers.plan import (
    Conflicts,
    Counts,
    LaunchPlan,
    Torchrun,
    backend_conflicts,
    read_agent,
    refuse,
    rendezvous_conflicts,
)

MODULE = "torch.distributed.run"

# The flags of torch 2.13.
GRAMMAR = Grammar(
    "torchrun",
    programs={"torchrun": ()},
    modules={MODULE: ()},
    switches=frozenset({"module", "no_python", "run_path", "standalone", "virtual_local_rank"}),
    valued=frozenset(
        {
            *("duplicate_stderr_filters", "duplicate_stdout_filters", "event_log_handler"),
            *("local_addr", "local_ranks_filter", "log_dir", "logs_specs", "master_addr"),
            *("master_port", "max_restarts", "monitor_interval", "nnodes", "node_rank"),
            *("nproc_per_node", "numa_binding", "rdzv_backend", "rdzv_conf", "rdzv_endpoint"),
            *("rdzv_id", "redirects", "role", "shutdown_timeout", "signals_to_handle"),
            *("start_method", "tee"),
        }
    ),
    aliases={"m": "module", "r": "redirects", "t": "tee"},
    separator="-",
    terminators=("--",),
    is_strict=True,
)

# argparse takes a lone dash, a negative number or a name with a space for a plain argument.
_FLAG = re.compile(r"-(?![0-9]*\.?[0-9]+\Z)[^ =]+(=.*)?", re.DOTALL)
_ONE_NODE_ONLY = ("standalone", "node_rank", "master_addr", "rdzv_endpoint")
_OWN_LOGS_OR_PROCESS = ("run_path", "redirects", "tee", "log_dir")


def read(argv: Sequence[str]) -> Call | None:
    """Parse a command that runs torchrun, so that `end` is the position of the script.

    Return None for any other command. Raise CommandError for one that torchrun would refuse.
    """
    if not (call := parse(GRAMMAR, argv)):
        return None
    end = next((flag.at for flag in call.flags if not _FLAG.fullmatch(argv[flag.at])), call.end)
    flags = tuple(flag for flag in call.flags if flag.at < end)
    for flag in flags:
        if flag.mistake:
            raise CommandError({flag.at: flag.mistake})
        if len(flag.span) > 1 and (flag.span.stop > len(argv) or _FLAG.fullmatch(flag.value)):
            raise CommandError({flag.at: "give this flag of torchrun a value"})
    if end < len(argv) and argv[end] == "--":
        end += 1
    if end == len(argv):
        raise CommandError({end - 1: "add the script for torchrun to run, such as train.py"})
    return replace(call, end=end, flags=flags)


def plan(call: Call, counts: Counts) -> LaunchPlan:
    """Add the job's counts to a torchrun command. Raise CommandError if they conflict."""
    refuse(_conflicts(call, counts))
    command = call.with_flags({"nnodes": counts.nodes, "nproc_per_node": counts.workers})
    script_at = call.end + len(command) - len(call.argv)
    agent = read_agent(
        call,
        program_at=script_at if call.has("no_python") else None,
        wraps_workers=not call.has(*_OWN_LOGS_OR_PROCESS),
    )
    workers = read_number(call.value("nproc_per_node")) or counts.workers
    follows_gpus = not (counts.procs_per_node or call.has("nproc_per_node"))
    return LaunchPlan(command, 1, workers, agent, worker_for_each_gpu=follows_gpus)


def wrap(command: tuple[str, ...], counts: Counts) -> LaunchPlan:
    """Put torchrun before a command that has no launcher, as `launcher: torchrun` asks."""
    program, program_at = command[0], None
    head = [program, "-m", MODULE] if is_python(program) else ["torchrun"]
    head += [f"--nnodes={counts.nodes}", f"--nproc-per-node={counts.workers}"]
    if not program.endswith(".py"):
        head.append("--no-python")
        program_at = len(head)
    agent = Torchrun(program_at, wraps_workers=True, restarts=False, c10d=False)
    follows_gpus = not counts.procs_per_node
    return LaunchPlan((*head, *command), 1, counts.workers, agent, worker_for_each_gpu=follows_gpus)


def _conflicts(call: Call, counts: Counts) -> Conflicts:
    nodes, procs = counts.nodes, counts.procs_per_node
    if (flag := call.find("nnodes")) and set(map(read_number, flag.value.split(":", 1))) != {nodes}:
        yield flag.at, f"it contradicts nodes, which is {nodes}; remove --nnodes"
    if (flag := call.find("nproc_per_node")) and not flag.value.isalpha():
        if not (count := read_number(flag.value)):
            yield flag.at, "give it a number that is at least 1, or gpu, cpu or auto"
        elif procs not in (0, count):
            yield flag.at, f"it contradicts procsPerNode, which is {procs}; keep only one"
    if (flag := call.find("max_restarts")) and read_number(flag.value) is None:
        yield flag.at, "give it a number that is at least 0"
    if call.has("module") and (flag := call.find("no_python")):
        yield flag.at, "torchrun takes either --no-python or --module; remove one"
    yield from rendezvous_conflicts(call, _ONE_NODE_ONLY, nodes)
    yield from backend_conflicts(call, nodes)
