"""Runs one more command in a pod, with its environment, its image and its GPUs."""

from collections.abc import Sequence

from dunscaith.adapter import Visit
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.query.pods import Pod

# Seconds that a job is given to start, for a visit that comes right after its launch.
PATIENCE = 20
GLANCE = 0.25


def visit(
    host: Host, pod: Pod, command: Sequence[str], terminal: bool
) -> tuple[list[str], dict[str, str]]:
    """The argv and the environment to run it with."""
    record, job = pod.record, pod.record.job
    host.root.open_to_act()
    for _ in range(int(PATIENCE / GLANCE)):
        state = record.refresh()
        claim, orders = (
            state.attempt.claim,
            record.paths.task_config(state.attempt.number, pod.part),
        )
        if state.finished and not state.is_kept(host.root.now()):
            break
        if claim and (node := pod.node(claim.attempt)) and record.disk.modified(orders):
            role = pod.part if len(job.parts) > 1 else None
            argv, environment = host.scheduler(record).visit(
                Visit(claim.handle, node, role, terminal)
            )
            visitor = (job.python, "-P", "-Xutf8", "-m", "dunscaith.runtime.visitor", str(orders))
            return [*argv, *visitor, node, str(pod.node_rank), *command], environment
        host.sleep(GLANCE)
    raise DunscaithError(
        f"job {record.id} is {record.state.state}, not running; `dunscaith status` says why"
    )
