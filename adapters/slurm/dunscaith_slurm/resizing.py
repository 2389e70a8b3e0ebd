"""Writes the assignments by which a job asks for another amount of a resource."""

import re

from dunscaith.spec.size import ALL, format_size
from dunscaith_slurm.batch.directives import by_name, has_only_gpus
from dunscaith_slurm.script import ALL_MEMORY
from dunscaith_slurm.stored import StoredOptions

_MEMORY_OPTION = re.compile("--mem(=|-p)")
_GPU_OPTION = re.compile("--gpus|--(gres|tres-p).*=.*gpu")


def names_memory(settings: StoredOptions) -> bool:
    return bool(settings.memory) or any(map(_MEMORY_OPTION.match, settings.sbatch_args))


def ask_for_memory(settings: StoredOptions, mebibytes: int | None, cpus: int) -> str | None:
    """Use the `memory` key, or the job's own --mem-per-cpu if its CPUs on a node are known."""
    for at, option in enumerate(settings.sbatch_args):
        if option.startswith("--mem-per-c") and mebibytes and cpus:
            return f"sbatchArgs.{at}=--mem-per-cpu={format_size(-(-mebibytes // cpus))}"
        if _MEMORY_OPTION.match(option) and not (mebibytes and option == ALL_MEMORY):
            return None
    return f"memory={format_size(mebibytes) if mebibytes else ALL}"


def ask_for_cpus(settings: StoredOptions, count: int) -> str | None:
    """Return None unless the job names a count of CPUs, and gets no more than it names."""
    given = by_name(settings)
    counts = [given.get(name, "1") for name in ("cpus-per-task", "cpus-per-gpu")]
    is_whole = settings.exclusive or any(e.startswith("--exclu") for e in settings.sbatch_args)
    is_named = settings.cpus_per_node or counts != ["1", "1"]
    return f"cpusPerNode={count}" if is_named and not is_whole else None


def takes_gpu_count(settings: StoredOptions) -> bool:
    is_named = any(map(_GPU_OPTION.match, (*settings.sbatch_args, *settings.srun_args)))
    return has_only_gpus(by_name(settings)) and not is_named
