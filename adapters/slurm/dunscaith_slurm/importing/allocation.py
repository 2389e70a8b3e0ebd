"""Works out the nodes, tasks, CPUs and GPUs that the options of sbatch or srun ask for."""

import re
from dataclasses import dataclass, replace

from dunscaith_slurm.arguments import gpus_in
from dunscaith_slurm.importing.builder import DraftBuilder, quoted
from dunscaith_slurm.importing.slurm_options import Options


@dataclass(frozen=True)
class Allocation:
    """What the script asks for. `tasks` and `gpus` are per node, and 0 means not given."""

    nodes: int = 1
    tasks: int = 1
    cpus_per_task: int = 0
    gpus: int = 0
    gpu_type: str | None = None
    # Set if each task sees only this many of its node's GPUs.
    gpus_per_task: int = 0


def read_allocation(options: Options, draft: DraftBuilder) -> Allocation:
    lines = {name: option.line for name, option in options.items()}
    nodes, total = _pop_count(options, "nodes", draft), _pop_count(options, "ntasks", draft)
    each = _pop_count(options, "ntasks-per-node", draft)
    if not nodes:
        nodes = -(-total // each) if total and each else 1
        if not each and total > 1:
            draft.note(lines["ntasks"], "with no --nodes, all tasks get one node; see `nodes`")
    each = _per_node(total, nodes, "tasks", lines["ntasks"], draft) if total else each or 1
    found = Allocation(nodes, each, _pop_count(options, "cpus-per-task", draft))
    for name in ("gpus", "gpus-per-task", "gpus-per-node", "gres"):
        found = _with_gpus(found, options, name, draft)
    if not (per_gpu := _pop_count(options, "ntasks-per-gpu", draft)):
        return found
    gpus = found.gpus or -(-found.tasks // per_gpu)
    return replace(found, gpus=gpus, tasks=found.tasks if total else gpus * per_gpu)


def read_step(options: Options, job: Allocation, line: int, draft: DraftBuilder) -> tuple[int, int]:
    """Return the number of nodes on which srun starts tasks, and the number of tasks on each."""
    nodes, total = _pop_count(options, "nodes", draft), _pop_count(options, "ntasks", draft)
    each = _pop_count(options, "ntasks-per-node", draft)
    nodes = nodes or min(job.nodes, -(-total // (each or 1)) or job.nodes)
    if nodes != job.nodes:
        draft.note(
            line, f"srun uses {nodes} of {job.nodes} nodes, so `nodes` is {nodes}", edit=True
        )
    return nodes, _per_node(total, nodes, "tasks", line, draft) if total else each or job.tasks


def _pop_count(options: Options, name: str, draft: DraftBuilder) -> int:
    """Remove an option and return its number, or 0 if it is absent or malformed."""
    if not (option := options.pop(name, None)):
        return 0
    found = re.fullmatch(r"\+?([0-9]{1,9})(-[0-9]+)?", (option.value or "").strip())
    if not found:
        draft.note(option.line, f"{quoted(option)} is left out: write a number", edit=True)
    elif found[2] and found[2][1:] != found[1]:
        draft.note(option.line, f"{quoted(option)} is a range; the job asks for {found[1]}")
    return int(found[1]) if found else 0


def _per_node(total: int, nodes: int, things: str, line: int, draft: DraftBuilder) -> int:
    """Divide a total over the nodes, rounding up, with a note if it does not divide evenly."""
    each = -(-total // nodes)
    if total % nodes:
        problem = f"{total} {things} cannot be spread evenly over {nodes} nodes"
        draft.note(line, f"{problem}, so each gets {each}; choose the count", edit=True)
    return each


def _with_gpus(found: Allocation, options: Options, name: str, draft: DraftBuilder) -> Allocation:
    """Move the GPUs that the option `name` asks for from `options` into the allocation."""
    option = options.get(name)
    if not option or not (asked := gpus_in(name, option.value or "")):
        return found
    del options[name]
    if others := [item for item in (option.value or "").split(",") if not gpus_in(name, item)]:
        options[name] = replace(option, value=",".join(others))
    kinds, count = {kind for kind, _ in asked}, sum(count for _, count in asked)
    if len(kinds) > 1:
        draft.note(option.line, "a job has one type of GPU; set `gpuType`", edit=True)
    if name == "gpus-per-task":
        found, count = replace(found, gpus_per_task=count), count * found.tasks
    elif name == "gpus":
        count = _per_node(count, found.nodes, "GPUs", option.line, draft)
    return replace(
        found, gpus=count, gpu_type=kinds.pop() or found.gpu_type if len(kinds) == 1 else None
    )
