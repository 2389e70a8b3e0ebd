"""Checks `sbatchArgs` and `srunArgs` against the job file's keys that ask for the same things."""

import re
from collections.abc import Iterator, Sequence

from dunscaith.adapter import Shape
from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith_slurm.gres import GPU, gpus_in
from dunscaith_slurm.options import SlurmOptions
from dunscaith_slurm.script import ALL_MEMORY, gpu_count, minutes
from dunscaith_slurm.stored import StoredOptions

# The options that matter here, each with the shortest abbreviation that Slurm takes for it.
_SHORTEST = {
    "cpus-per-gpu": "cpus-per-g",
    "dependency": "dep",
    "gpus": "gpus",
    "gpus-per-node": "gpus-per-n",
    "gpus-per-socket": "gpus-per-s",
    "gpus-per-task": "gpus-per-t",
    "gres": "gres",
    "mem-per-cpu": "mem-per-c",
    "mem-per-gpu": "mem-per-g",
    "ntasks-per-gpu": "ntasks-per-g",
    "ntasks-per-tres": "ntasks-per-t",
    "sockets-per-node": "so",
    "stepmgr": "ste",
    "time-min": "time-",
    "tres-per-task": "tres-p",
}


@frozen
class _Option:
    key: str
    written: str
    name: str
    value: str

    def refusal(self, reason: str) -> str:
        return f"{self.key} has {self.written}, {reason}"

    @property
    def gpus(self) -> list[tuple[str | None, int]]:
        return gpus_in(self.name, self.value)


def fit(settings: StoredOptions, shape: Shape) -> tuple[StoredOptions, int]:
    """Return the options to store and the GPUs that a node gets. Raise BadInputError on a clash."""
    if settings.directives:
        raise BadInputError("directives are for launcher: batch; use the other keys, or sbatchArgs")
    batch, step = _read("sbatchArgs", settings.sbatch_args), _read("srunArgs", settings.srun_args)
    options = [*batch.values(), *step.values()]
    counts = {
        option: _gpus_per_node(option, settings, shape, siblings)
        for siblings in (batch, step)
        for option in siblings.values()
        if option.gpus
    }
    gpus = shape.gpus_per_node or next(filter(None, counts.values()), 0)
    reasons = [(each, _clash(each, settings, shape)) for each in options]
    reasons += [(each, _gpu_clash(each, n, gpus, settings, shape)) for each, n in counts.items()]
    if refusals := [option.refusal(reason) for option, reason in reasons if reason]:
        raise BadInputError("\n".join(refusals))
    if gpus != shape.gpus_per_node:
        settings = settings.model_copy(update={"gpu_request": "none"})
    joined = {
        "sbatch_args": tuple(_merge_gres(settings.sbatch_args, batch, settings, gpus)),
        "srun_args": tuple(_merge_gres(settings.srun_args, step, settings, gpus)),
    }
    return settings.model_copy(update=joined), gpus


def min_time_option(options: SlurmOptions) -> list[str]:
    """Return `minTime` as sbatch's option. Raise BadInputError if `sbatchArgs` has that too."""
    if options.min_time is None:
        return []
    if duplicate := _read("sbatchArgs", options.sbatch_args).get("time-min"):
        raise BadInputError(duplicate.refusal("which contradicts minTime; keep only one"))
    return [f"--time-min={minutes(options.min_time)}"]


def dependencies(settings: StoredOptions) -> list[str]:
    """Return the job ids in the user's own --dependency."""
    option = _read("sbatchArgs", settings.sbatch_args).get("dependency")
    return re.findall(r"(?:^|[:,?])([0-9]+)", option.value) if option else []


def _read(key: str, arguments: Sequence[str]) -> dict[str, _Option]:
    """Return the last use of each option in `_SHORTEST`, since Slurm obeys the last."""
    options = {}
    for argument in arguments:
        spelt, _, value = argument[2:].partition("=")
        for name, shortest in _SHORTEST.items():
            if name.startswith(spelt) and spelt.startswith(shortest):
                options[name] = _Option(key, argument, name, value)
    return options


def _clash(option: _Option, settings: StoredOptions, shape: Shape) -> str | None:
    """Return why an option cannot be used with the job's other keys, or None if it can."""
    name, value = option.name, option.value.lower()
    if name == "dependency" and "singleton" in value:
        return (
            "but singleton compares Slurm's job names, and dunscaith makes each one unique; "
            "name the earlier job with `dunscaith submit --after-any JOB`"
        )
    if name == "stepmgr" and shape.spare_nodes:
        return "with which no step can start once the first node is lost; remove it, or spareNodes"
    if name.startswith("ntasks-per-"):
        return "which Slurm refuses beside a count of tasks; use gpusPerNode and procsPerNode"
    if name.startswith("mem-per-") and option.key == "srunArgs":
        return "but the tasks share all of the job's memory; use the memory key, or sbatchArgs"
    if name.startswith("mem-per-") and (settings.memory or ALL_MEMORY in settings.sbatch_args):
        return "which contradicts the memory key; keep only one"
    asks_for_cpus = name == "cpus-per-gpu" or (
        name == "tres-per-task" and re.search("(^|,)cpu[:=]", value)
    )
    if asks_for_cpus and option.key == "sbatchArgs" and settings.cpus_per_node:
        return "which contradicts cpusPerNode; keep only one"
    return None


def _gpus_per_node(
    option: _Option, settings: StoredOptions, shape: Shape, siblings: dict[str, _Option]
) -> int | None:
    """Return the GPUs that an option gives each node.

    Return None unless the count is the same on every node, in the allocation and in the step.
    """
    count, in_step = sum(count for _, count in option.gpus), option.key == "srunArgs"
    match option.name:
        case "gpus":
            each, rest = divmod(count, shape.nodes)
            # Slurm spreads a total as it likes, unless the job has a count for each node too.
            is_pinned = shape.gpus_per_node and not in_step
            is_even = not rest and (is_pinned or 1 in (each, shape.nodes))
            return each if is_even and (in_step or not shape.spare_nodes) else None
        case "gpus-per-task" | "tres-per-task":
            allocated = 1 if settings.cpus_per_node else shape.workers_per_node
            return (
                count * shape.tasks_per_node
                if in_step or allocated == shape.tasks_per_node
                else None
            )
        case "gpus-per-socket":
            sockets = siblings["sockets-per-node"].value if "sockets-per-node" in siblings else ""
            return count * int(sockets) if re.fullmatch("[0-9]{1,9}", sockets) else None
        case _:
            return count


def _gpu_clash(
    option: _Option, count: int | None, gpus: int, settings: StoredOptions, shape: Shape
) -> str | None:
    if count is None:
        return "which would not give each node's workers their GPUs; use gpusPerNode instead"
    if count != gpus and shape.gpus_per_node:
        return f"which makes {count} GPUs on a node, where gpusPerNode is {gpus}; remove it"
    if count != gpus:
        return f"which makes {count} GPUs on a node, and not {gpus}; use gpusPerNode instead"
    if gpus > shape.workers_per_node and shape.worker_for_each_gpu:
        return f"but the workers are counted by gpusPerNode; write gpusPerNode: {gpus} instead"
    if settings.gpu_type and {kind for kind, _ in option.gpus} - {None, settings.gpu_type}:
        return f"but gpuType is {settings.gpu_type}; use gpusPerNode and gpuType instead"
    return None


def _merge_gres(
    arguments: Sequence[str], options: dict[str, _Option], settings: StoredOptions, gpus: int
) -> Iterator[str]:
    """Add the job's GPUs to the user's --gres, which would otherwise replace the job's own."""
    gres = options.get("gres")
    is_needed = gres and gpus and settings.gpu_request == "gres"
    for argument in arguments:
        if gres and is_needed and argument == gres.written and not any(k for k, _ in gres.gpus):
            others = [item for item in gres.value.split(",") if item and not GPU.fullmatch(item)]
            yield "--gres=" + ",".join([f"gpu:{gpu_count(settings, gpus)}", *others])
        else:
            yield argument
