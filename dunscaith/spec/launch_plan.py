"""Decides how many tasks a node gets and what each of them runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from dunscaith.spec.launcher_plan import Counts, Launcher, wire
from dunscaith.spec.launchers import Call, find_call
from dunscaith.spec.torchrun import (
    MODULE,
    CommandError,
    Flag,
    find_arguments,
    is_python,
    read_arguments,
    read_number,
)

_ONE_NODE_ONLY = ("standalone", "node-rank", "master-addr", "rdzv-endpoint")
_OWN_LOGS_OR_PROCESS = ("run-path", "redirects", "tee", "log-dir")


@dataclass(frozen=True)
class Torchrun:
    program_at: int | None
    """With --no-python, the index in the command of the workers' program."""
    wraps_workers: bool
    """False where the workers have no command line, or torchrun takes their output."""
    restarts: bool
    c10d: bool


@dataclass(frozen=True)
class LaunchPlan:
    command: tuple[str, ...]
    tasks_per_node: int
    workers_per_node: int
    """An estimate, where torchrun is told to count the devices itself."""
    torchrun: Torchrun | None
    """Set for each launcher that gives its workers their ranks."""
    launcher: Launcher | None = None
    worker_for_each_gpu: bool = False
    """Nothing but gpusPerNode says how many workers the launcher starts."""


def plan_launch(
    command: tuple[str, ...],
    *,
    nodes: int,
    gpus_per_node: int = 0,
    procs_per_node: int = 0,
    launcher: str | None = None,
) -> LaunchPlan:
    """Raises CommandError for a launcher's command that is incomplete or contradicts the file."""
    counts = Counts(nodes, gpus_per_node, procs_per_node)
    workers = counts.workers
    if (start := find_arguments(command)) is not None:
        return _plan_torchrun(command, start, nodes, procs_per_node, workers)
    call = find_call(command)
    if call and (plan := _plan_launcher(command, call, counts)):
        return plan
    if launcher == "torchrun" and not call:
        return replace(_wrap(command, nodes, workers), worker_for_each_gpu=not procs_per_node)
    # A launcher that starts one child is not put inside another. Its tasks stand for the workers.
    tasks = workers if launcher == "torchrun" else procs_per_node or 1
    return LaunchPlan(command, tasks, tasks, None)


def _plan_launcher(command: tuple[str, ...], call: Call, counts: Counts) -> LaunchPlan | None:
    if not (wired := wire(command, call, counts)):
        return None
    restarts, backend = read_number(call.value("max_restarts")), call.value("rdzv_backend")
    agent = Torchrun(None, wraps_workers=False, restarts=bool(restarts), c10d=backend == "c10d")
    return LaunchPlan(
        wired.command, 1, wired.workers, agent, wired.launcher, wired.worker_for_each_gpu
    )


def _wrap(command: tuple[str, ...], nodes: int, workers: int) -> LaunchPlan:
    program = command[0]
    is_script = program.endswith(".py")
    head: tuple[str, ...] = (program, "-m", MODULE) if is_python(program) else ("torchrun",)
    head += _counts({}, nodes, workers) + (() if is_script else ("--no-python",))
    program_at = None if is_script else len(head)
    torchrun = Torchrun(program_at, wraps_workers=True, restarts=False, c10d=False)
    return LaunchPlan(head + command, 1, workers, torchrun)


def _plan_torchrun(
    command: tuple[str, ...], start: int, nodes: int, procs_per_node: int, workers: int
) -> LaunchPlan:
    arguments = read_arguments(command, start)
    flags = arguments.flags
    if remedies := dict(_count_conflicts(flags, nodes, procs_per_node)) | dict(
        _wiring_conflicts(flags, nodes)
    ):
        raise CommandError(remedies)
    added = _counts(flags, nodes, workers)
    torchrun = Torchrun(
        program_at=arguments.script_at + len(added) if "no-python" in flags else None,
        wraps_workers=not any(name in flags for name in _OWN_LOGS_OR_PROCESS),
        restarts=bool(read_number(_value(flags, "max-restarts"))),
        c10d=_value(flags, "rdzv-backend") == "c10d",
    )
    workers = read_number(_value(flags, "nproc-per-node")) or workers
    command = command[:start] + added + command[start:]
    follows_gpus = not (procs_per_node or "nproc-per-node" in flags)
    return LaunchPlan(command, 1, workers, torchrun, worker_for_each_gpu=follows_gpus)


def _counts(flags: Mapping[str, Flag], nodes: int, workers: int) -> tuple[str, ...]:
    counts = {"nnodes": nodes, "nproc-per-node": workers}
    return tuple(f"--{name}={count}" for name, count in counts.items() if name not in flags)


def _count_conflicts(
    flags: Mapping[str, Flag], nodes: int, procs_per_node: int
) -> Iterator[tuple[int, str]]:
    if (flag := flags.get("nnodes")) and set(map(read_number, flag.value.split(":", 1))) != {nodes}:
        yield flag.at, f"it contradicts nodes, which is {nodes}; remove --nnodes"
    if (flag := flags.get("nproc-per-node")) and not flag.value.isalpha():
        if not (count := read_number(flag.value)):
            yield flag.at, "give it a number that is at least 1, or gpu, cpu or auto"
        elif procs_per_node not in (0, count):
            yield flag.at, f"it contradicts procsPerNode, which is {procs_per_node}; keep only one"
    if (flag := flags.get("max-restarts")) and read_number(flag.value) is None:
        yield flag.at, "give it a number that is at least 0"


def _wiring_conflicts(flags: Mapping[str, Flag], nodes: int) -> Iterator[tuple[int, str]]:
    if "module" in flags and "no-python" in flags:
        yield flags["no-python"].at, "torchrun takes either --no-python or --module; remove one"
    if nodes == 1:
        return
    for name in _ONE_NODE_ONLY:
        if flag := flags.get(name):
            yield flag.at, f"remove --{name}, since dunscaith connects the {nodes} nodes itself"
    if (flag := flags.get("rdzv-backend")) and flag.value not in ("static", "c10d"):
        yield flag.at, "use the static or the c10d backend, or remove --rdzv-backend"


def _value(flags: Mapping[str, Flag], name: str) -> str:
    return flags[name].value if name in flags else ""
