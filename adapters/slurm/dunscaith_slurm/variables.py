"""Adjusts Slurm's variables for the srun that starts a step, and for the step's tasks."""

from collections.abc import Mapping, Sequence

PREFIXES = (
    *("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SACCT_", "SCANCEL_"),
    *("SCONTROL_", "SINFO_", "SCRON_"),
)
# sbatch sets these to reserve CPUs for the workers, and srun would take them for its tasks.
TASK_SHAPE = (
    *("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS", "SLURM_NPROCS"),
    *("SLURM_NTASKS_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"),
)
# srun would take this total for the step's, and spread it unevenly over the nodes.
_GPUS, _GPUS_ASIDE = "SLURM_GPUS", "SLURM_DUNSCAITH_GPUS"
# The batch script has the first role's memory, and a step asks for 0, which means all of it.
_MEMORY, _MEMORY_ASIDE = "SLURM_MEM_PER_NODE", "SLURM_DUNSCAITH_MEMORY"

_PLACE = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_NPROCS"),
    *("SLURM_NTASKS_PER_NODE", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES"),
    *("SLURM_GTIDS", "SLURM_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)

# Each variable that a task's command gets, and the variable of the task that it is copied from.
COPIES = {
    # Under Pyxis the image is a step of its own, which would say that its task is the only one.
    **{name: name for name in _PLACE},
    # The job's nodes include spares, and those that were lost or set aside.
    "SLURM_JOB_NODELIST": "SLURM_STEP_NODELIST",
    "SLURM_NODELIST": "SLURM_STEP_NODELIST",
    "SLURM_JOB_NUM_NODES": "SLURM_STEP_NUM_NODES",
    "SLURM_NNODES": "SLURM_STEP_NUM_NODES",
    _GPUS: _GPUS_ASIDE,
    _MEMORY: _MEMORY_ASIDE,
}
# What a packed member's command also takes from its step, where the pack's job has all of it.
MEMBER_COPIES = {
    "SLURM_JOB_GPUS": "SLURM_STEP_GPUS",
    "SLURM_JOB_CPUS_PER_NODE": "SLURM_CPUS_ON_NODE",
}
# srun sets this only with --cpus-per-task, which would keep the step from the remaining CPUs.
SHARES = {"SLURM_CPUS_PER_TASK": "SLURM_CPUS_ON_NODE"}
# An srun that names no nodes fails to read this file, and prints its name.
STEP_GUARD = {
    "SLURM_HOSTFILE": "/dunscaith: every task runs this srun; to run it once, set launcher: batch"
}
# What a task must not pass to the srun that starts its image.
NARROWING = (*SHARES, _GPUS, _MEMORY)


def for_step(environ: Mapping[str, str], options: Sequence[str]) -> dict[str, str]:
    """Return the environment for an srun that has these options."""
    kept = {
        name: value
        for name, value in environ.items()
        if name.partition("_HET_GROUP_")[0] not in TASK_SHAPE
    }
    given = dict(each.partition("=")[::2] for each in options)
    own = f"_HET_GROUP_{given['--het-group']}" if "--het-group" in given else ""
    # A packed member's step has its own memory. Every other asks for 0, which is all of the job's.
    memory = given.get("--mem", "0").removesuffix("M")
    memory = kept.get(_MEMORY + own, "") if memory == "0" else memory
    added = {
        **dict.fromkeys((_MEMORY, _MEMORY_ASIDE), memory),
        _GPUS_ASIDE: kept.get(_GPUS + own, kept.get(_GPUS)),
        "SLURM_NTASKS_PER_NODE": given.get("--ntasks-per-node"),
    }
    for name in (_MEMORY, _GPUS, _GPUS + own):
        kept.pop(name, None)
    return kept | {name: value for name, value in added.items() if value}
