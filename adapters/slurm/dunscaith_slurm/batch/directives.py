"""Fits the `directives` of a job to its other keys, and turns them into options for sbatch.

Most describe the allocation, and go to sbatch as they are. The others describe the script's files,
variables and warning. sbatch would apply those to dunscaith's own script, so they are kept back.
"""

import re
from collections.abc import Iterator
from datetime import timedelta
from signal import Signals

from dunscaith.adapter import Request, ScriptWarning, Shape
from dunscaith.errors import BadInputError
from dunscaith_slurm.gres import gpus_in
from dunscaith_slurm.options import SIGNAL
from dunscaith_slurm.stored import StoredOptions

_TASKS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
_CPUS = ("cpus-per-task", "cpus-per-gpu")
_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task")
# These count over all nodes, so a follow-up job of one node leaves them out.
_TOTALS = ("nodes", "ntasks", "gpus")
_KEPT_BACK = (
    "output",
    "error",
    "input",
    "open-mode",
    "signal",
    "export",
    "get-user-env",
    "dependency",
)
# The variables that dunscaith's own Python may need, whatever the script exports.
FOR_PYTHON = ("PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH")


def by_name(settings: StoredOptions) -> dict[str, str]:
    """Return the value of each directive. Of one that is given twice, sbatch takes the last."""
    return dict(each[2:].partition("=")[::2] for each in settings.directives)


def fit(settings: StoredOptions, shape: Shape) -> tuple[StoredOptions, int]:
    """Drop the directives that a key replaces. Return the rest, and the GPUs that a node gets."""
    if settings.srun_args:
        raise BadInputError("a batch job calls srun itself; move srunArgs to the script's srun")
    if any(re.match("--dep.*=.*singleton", each) for each in settings.sbatch_args):
        raise BadInputError("singleton must be the only dependency; give the others to --after")
    given = by_name(settings)
    replaced = {*(_TASKS if shape.workers_per_node > 1 else ())}
    replaced.update(_CPUS if settings.cpus_per_node else ())
    replaced.update(name for name in _GPUS if shape.gpus_per_node and _gpus(given, name))
    if given.get("nodes", "").partition("-")[0] != str(shape.nodes):
        replaced.add("nodes")
    if shape.gpus_per_node and not has_only_gpus(given):
        raise BadInputError("gpusPerNode would replace all of --gres; add the GPUs to that instead")
    kept = (each for each in settings.directives if each[2:].partition("=")[0] not in replaced)
    settings = settings.model_copy(update={"directives": tuple(kept)})
    given = by_name(settings)
    tasks = _tasks_per_node(given, shape.nodes, shape.workers_per_node)
    counts = [_gpus(given, name) for name in ("gres", "gpus-per-node")]
    counts += [_gpus(given, name) * tasks for name in ("gpus-per-task", "tres-per-task")]
    counts.append(_gpus(given, "gpus") // shape.nodes)
    return settings, shape.gpus_per_node or max(counts)


def tasks_and_cpus(request: Request, settings: StoredOptions) -> Iterator[str]:
    """Yield the options for the nodes, the tasks and their CPUs, with the other directives.

    Nothing is added that the job did not ask for, since each option sets a variable in the script.
    """
    given = by_name(settings)
    left_out = {*_KEPT_BACK, *(_TOTALS if request.follow_up and request.nodes == 1 else ())}
    if request.nodes > 1 and "nodes" not in given:
        yield f"--nodes={request.nodes}"
    if request.workers_per_node > 1:
        yield f"--ntasks-per-node={request.workers_per_node}"
    if cpus := settings.cpus_per_node:
        tasks = _tasks_per_node(given, request.nodes, request.workers_per_node)
        yield f"--cpus-per-task={-(-cpus // tasks)}"
    yield from (each for each in settings.directives if each[2:].partition("=")[0] not in left_out)
    yield from environment(settings)


def environment(settings: StoredOptions) -> Iterator[str]:
    """Yield the options that choose the variables with which the script starts."""
    yield from (each for each in settings.directives if each.startswith("--get-user-env"))
    if (names := exported(settings)) is not None:
        # Slurm then starts from the user's login environment, as it would for the script.
        yield f"--export={','.join((*names, *FOR_PYTHON))}"


def has_gpus(settings: StoredOptions) -> bool:
    given = by_name(settings)
    return any(_gpus(given, name) for name in _GPUS)


def gpus_in_all(settings: StoredOptions, nodes: int) -> int | None:
    """Return the GPUs of all nodes together, unless the directives have a count for each node."""
    given = by_name(settings)
    tasks, sockets = (_count(given, name) for name in ("ntasks", "sockets-per-node"))
    per_task = _gpus(given, "gpus-per-task") or _gpus(given, "tres-per-task")
    by_socket = _gpus(given, "gpus-per-socket") * sockets * nodes
    shared = -(-tasks // each) if (each := _count(given, "ntasks-per-gpu")) else 0
    return _gpus(given, "gpus") or per_task * tasks or by_socket or shared or None


def exported(settings: StoredOptions) -> list[str] | None:
    """Return the names of the submitter's variables that --export passes on, or None for all."""
    names = [each for each in export_items(settings) if "=" not in each]
    is_all = "export" not in by_name(settings) or "ALL" in map(str.upper, names)
    return None if is_all else [each for each in names if each.upper() not in ("NONE", "NIL")]


def export_items(settings: StoredOptions) -> list[str]:
    return re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", by_name(settings).get("export", ""))


def warning(settings: StoredOptions) -> ScriptWarning | None:
    if not (found := SIGNAL.fullmatch(by_name(settings).get("signal", ""))):
        return None
    flags, name, seconds = (each.upper() for each in found.groups(""))
    number = int(name) if name.isdecimal() else Signals[f"SIG{name}"]
    lead = timedelta(seconds=max(int(seconds or 60), 1))
    return ScriptWarning(signal=number, lead=lead, to_script="B" in flags)


def has_only_gpus(given: dict[str, str]) -> bool:
    """Tell whether --gres, if it is given, asks for nothing but GPUs."""
    return all(gpus_in("gres", each) for each in given.get("gres", "gpu").split(","))


def _gpus(given: dict[str, str], name: str) -> int:
    return sum(count for _, count in gpus_in(name, given[name])) if name in given else 0


def _count(given: dict[str, str], name: str) -> int:
    return int(value) if (value := given.get(name, "")).isdecimal() else 0


def _tasks_per_node(given: dict[str, str], nodes: int, workers: int) -> int:
    return _count(given, "ntasks-per-node") or -(-_count(given, "ntasks") // nodes) or workers
