"""Chooses the launcher that a command runs, and plans the command's start accordingly."""

from dunscaith.spec.launchers import accelerate, deepspeed, torchrun, trainers
from dunscaith.spec.launchers.parser import parse
from dunscaith.spec.launchers.plan import Counts, LaunchPlan
from dunscaith.spec.words import BATCH


def plan_launch(
    command: tuple[str, ...],
    *,
    nodes: int,
    gpus_per_node: int = 0,
    procs_per_node: int = 0,
    launcher: str | None = None,
) -> LaunchPlan:
    """Decide how many tasks a node gets and what each runs. `launcher` is the job file's key.

    Raise CommandError for a launcher's command that is incomplete or contradicts the job file.
    """
    if launcher == BATCH:
        return LaunchPlan(command, 1, procs_per_node or 1, None)
    counts = Counts(nodes, gpus_per_node, procs_per_node)
    if call := torchrun.read(command):
        return torchrun.plan(call, counts)
    if own_workers := trainers.plan(command, counts):
        return own_workers
    # With `launcher: torchrun`, a launcher that starts one child is not put inside torchrun.
    # Each worker is then a task.
    tasks = counts.workers if launcher == "torchrun" else procs_per_node or 1
    unchanged = LaunchPlan(command, tasks, tasks, None)
    for grammar, plan in (
        (accelerate.GRAMMAR, accelerate.plan),
        (deepspeed.GRAMMAR, deepspeed.plan),
    ):
        if (call := parse(grammar, command)) and call.end < len(command):
            return plan(call, counts) or unchanged
    return torchrun.wrap(command, counts) if launcher == "torchrun" else unchanged
