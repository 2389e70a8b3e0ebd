"""The nodes, tasks, CPUs and GPUs that the options of sbatch or of srun ask for."""

import re
from dataclasses import dataclass, replace

from dunscaith_slurm.arguments import gpus_in
from dunscaith_slurm.importing.flags import Options
from dunscaith_slurm.importing.sheet import Sheet, quoted


@dataclass(frozen=True)
class Allocation:
    """Each count is for one node, and 0 where the script gives none."""

    nodes: int = 1
    tasks: int = 1
    cpus_per_task: int = 0
    gpus: int = 0
    gpu_type: str | None = None
    # Where each task sees only so many of its node's.
    gpus_per_task: int = 0


def read_allocation(options: Options, sheet: Sheet) -> Allocation:
    lines = {name: option.line for name, option in options.items()}
    nodes, total = _count(options, "nodes", sheet), _count(options, "ntasks", sheet)
    each = _count(options, "ntasks-per-node", sheet)
    if not nodes:
        nodes = -(-total // each) if total and each else 1
        if not each and total > 1:
            sheet.note(lines["ntasks"], "with no --nodes, all tasks get one node; see `nodes`")
    each = _share(total, nodes, "tasks", lines["ntasks"], sheet) if total else each or 1
    found = Allocation(nodes, each, _count(options, "cpus-per-task", sheet))
    for name in ("gpus", "gpus-per-task", "gpus-per-node", "gres"):
        found = _with_gpus(found, options, name, sheet)
    if not (per_gpu := _count(options, "ntasks-per-gpu", sheet)):
        return found
    gpus = found.gpus or -(-found.tasks // per_gpu)
    return replace(found, gpus=gpus, tasks=found.tasks if total else gpus * per_gpu)


def read_step(options: Options, job: Allocation, line: int, sheet: Sheet) -> tuple[int, int]:
    """The nodes on which srun starts tasks, and the tasks on each."""
    nodes, total = _count(options, "nodes", sheet), _count(options, "ntasks", sheet)
    each = _count(options, "ntasks-per-node", sheet)
    nodes = nodes or min(job.nodes, -(-total // (each or 1)) or job.nodes)
    if nodes != job.nodes:
        sheet.note(
            line, f"srun uses {nodes} of {job.nodes} nodes, so `nodes` is {nodes}", edit=True
        )
    return nodes, _share(total, nodes, "tasks", line, sheet) if total else each or job.tasks


def _count(options: Options, name: str, sheet: Sheet) -> int:
    if not (option := options.pop(name, None)):
        return 0
    found = re.fullmatch(r"\+?([0-9]{1,9})(-[0-9]+)?", (option.value or "").strip())
    if not found:
        sheet.note(option.line, f"{quoted(option)} is left out: write a number", edit=True)
    elif found[2] and found[2][1:] != found[1]:
        sheet.note(option.line, f"{quoted(option)} is a range; the job asks for {found[1]}")
    return int(found[1]) if found else 0


def _share(total: int, nodes: int, things: str, line: int, sheet: Sheet) -> int:
    each = -(-total // nodes)
    if total % nodes:
        problem = f"{total} {things} cannot be spread evenly over {nodes} nodes"
        sheet.note(line, f"{problem}, so each gets {each}; choose the count", edit=True)
    return each


def _with_gpus(found: Allocation, options: Options, name: str, sheet: Sheet) -> Allocation:
    option = options.get(name)
    if not option or not (asked := gpus_in(name, option.value or "")):
        return found
    del options[name]
    if others := [item for item in (option.value or "").split(",") if not gpus_in(name, item)]:
        options[name] = replace(option, value=",".join(others))
    kinds, count = {kind for kind, _ in asked}, sum(count for _, count in asked)
    if len(kinds) > 1:
        sheet.note(option.line, "a job has one type of GPU; set `gpuType`", edit=True)
    if name == "gpus-per-task":
        found, count = replace(found, gpus_per_task=count), count * found.tasks
    elif name == "gpus":
        count = _share(count, found.nodes, "GPUs", option.line, sheet)
    return replace(
        found, gpus=count, gpu_type=kinds.pop() or found.gpu_type if len(kinds) == 1 else None
    )
