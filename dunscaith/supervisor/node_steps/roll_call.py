"""Finds out which nodes still answer, before a restart relies on a node that ran no task.

The scheduler takes minutes to notice a dead node, and an attempt on that node would spend budget.
"""

import os
from collections.abc import Collection, Sequence

from dunscaith.engine.host import Host
from dunscaith.records.job import ResolvedJob
from dunscaith.supervisor.machine import BatchMachine, kill_srun
from dunscaith.supervisor.node_steps.starter import NodeStep

STEP_NAME = "roll-call"
# Each node needs a step of its own, since a dead node would fail a step for them all.
MOST_STEPS = 64
# Both in seconds.
SHORTEST_TIMEOUT = 10
POLL_INTERVAL = 0.05


def absent_nodes(
    host: Host,
    job: ResolvedJob,
    srun: Sequence[str],
    machine: BatchMachine,
    nodes: Collection[str],
    needed: int,
) -> set[str] | None:
    """Run `true` on each node until `needed` have answered, and return those that have not yet.

    With more than MOST_STEPS nodes, ask none and return an empty set. Return None if an ending
    signal came meanwhile, since no step starts in a job that is ending.
    """
    adapter = host.adapter(job.adapter)
    if len(nodes) > MOST_STEPS:
        return set()
    steps, signalled_at = {}, machine.terminated_at
    for node in sorted(nodes):
        request = NodeStep(STEP_NAME, [node], srun, os.environ, ["true"])
        steps[node], _ = request.start(adapter, machine.spawn)
    timeout = max(job.resilience.node_timeout.total_seconds(), SHORTEST_TIMEOUT)
    until = machine.monotonic() + timeout
    while True:
        codes = {node: step.poll() for node, step in steps.items()}
        present = {node for node, code in codes.items() if code == 0}
        is_over = None not in codes.values() or machine.monotonic() > until
        if len(present) >= needed or is_over or machine.terminated_at != signalled_at:
            break
        machine.sleep(POLL_INTERVAL)
    for step in steps.values():
        kill_srun(step, keep_step=False)
    return {*nodes} - present if machine.terminated_at == signalled_at else None
