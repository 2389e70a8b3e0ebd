"""Restates what a member asks of sbatch in the few terms that a step can be given."""

import re
from dataclasses import replace

from dunscaith.adapter import Request
from dunscaith.spec.size import parse_size
from dunscaith_slurm.batch.directives import by_name
from dunscaith_slurm.gres import gpus_in
from dunscaith_slurm.stored import read_options

# The options, by their shortest abbreviations, that would size or place a pack as one member.
_FOR_ONE_JOB = re.compile(
    "--(gp|gre|cpus|mem-p|mem=|min|nt|tres|so|cor|thr|hi|ex[acpt]|node|ov|time|tm|li|bb|ste|conta)"
)
_MEMORY = re.compile(r"--mem-per-(cpu|gpu)=([1-9][0-9]{0,8})([MGT]?)B?", re.IGNORECASE)
_ONE = ("nodes", "ntasks", "ntasks-per-node")
_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
# The directives that describe the script, and not its allocation.
_OF_SCRIPT = ("output", "error", "input", "open-mode", "signal", "export", "get-user-env")


class NotAStepError(Exception):
    """A member asks for something that a step cannot have to itself."""


def as_step(member: Request) -> Request:
    """Return the request with its CPUs, GPUs and memory as plain keys. Raise NotAStepError."""
    settings = read_options(member.options)
    given, cpus, kind = by_name(settings), settings.cpus_per_node, settings.gpu_type
    if member.is_batch and member.workers_per_node > 1:
        raise NotAStepError("it is a script with several tasks")
    if member.gpus_per_node and settings.gpu_request == "none" and not given.keys() & {*_GPUS}:
        raise NotAStepError("Slurm cannot give its step GPUs, which it asks for in its own way")
    for name, value in given.items():
        if name in _GPUS and len(found := gpus_in(name, value)) == len(value.split(",")) == 1:
            kind = found[0][0]
        elif name in ("cpus-per-task", "cpus-per-gpu") and value.isdecimal():
            cpus = int(value) * (max(member.gpus_per_node, 1) if name.endswith("gpu") else 1)
        elif not (name in (*_OF_SCRIPT, "dependency") or (name in _ONE and value == "1")):
            raise NotAStepError(f"a step cannot have --{name}={value}")
    memory, others = member.memory, []
    for option in settings.sbatch_args:
        if each := _MEMORY.fullmatch(option):
            count = member.gpus_per_node if each[1] == "gpu" else cpus or member.workers_per_node
            memory = memory or count * parse_size(f"{each[2]}{each[3].upper() or 'M'}")
        else:
            others.append(option)
    if option := next(filter(_FOR_ONE_JOB.match, (*others, *settings.srun_args)), ""):
        raise NotAStepError(f"a step cannot have {option}")
    kept = (each for each in settings.directives if each[2:].partition("=")[0] in _OF_SCRIPT)
    plain = {
        "cpus_per_node": cpus,
        "gpu_type": kind,
        "sbatch_args": (*others,),
        "directives": (*kept,),
    }
    if settings.gpu_request == "none":
        plain["gpu_request"] = "gres"
    return replace(
        member, memory=memory, options=settings.model_copy(update=plain).model_dump(mode="json")
    )
