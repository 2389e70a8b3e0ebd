"""Builds the step that runs a command in a pod, with the pod's environment, image and GPUs."""

from collections.abc import Sequence

from dunscaith.adapter import ExecStep
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.query.pods import Pod

# Seconds to wait for the job to start, for an `exec` that comes right after the job's launch.
START_TIMEOUT = 20
POLL_INTERVAL = 0.25
# The job's Python may be a wrapper, whose banner must stay out of the command's output. The wrapper
# gets stderr as its stdout, and the real stdout as descriptor 9, unless it closes that descriptor.
HIDE_STDOUT = """
"$0" -I -S -c 'import os; os.fstat(9)' </dev/null >/dev/null 2>&1 9>&1 && exec "$0" "$@" 9>&1 >&2
exec "$0" "$@"
"""
RUN_VISITOR = """
import contextlib, os, runpy
with contextlib.suppress(OSError):
    os.dup2(9, 1)
    os.close(9)
runpy.run_module("dunscaith.runtime.visitor", run_name="__main__")
"""


def exec_step(
    host: Host, pod: Pod, command: Sequence[str], terminal: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the argv and environment that run a command in a pod, once the pod has started."""
    record, job = pod.record, pod.record.job
    host.root.open_to_act()
    for _ in range(int(START_TIMEOUT / POLL_INTERVAL)):
        state = record.refresh()
        claim, config = (
            state.attempt.claim,
            record.paths.task_config(state.attempt.number, pod.part),
        )
        if state.finished and not state.is_kept(host.root.now()):
            break
        if claim and (node := pod.node(claim.attempt)) and record.disk.modified(config):
            role = pod.part if len(job.parts) > 1 else None
            argv, environment = host.scheduler(record).exec_step(
                ExecStep(claim.handle, node, role, terminal)
            )
            argv += ["/bin/sh", "-c", HIDE_STDOUT, job.python, "-P", "-Xutf8", "-c", RUN_VISITOR]
            return [*argv, str(config), node, str(pod.node_rank), *command], environment
        host.sleep(POLL_INTERVAL)
    raise DunscaithError(
        f"job {record.id} is {record.state.state}, not running; `dunscaith status` says why"
    )
