"""The step that an heir starts: a successor, and the parent that sees it out."""

from contextlib import suppress

from dunscaith.adapter import Allocation, Handle
from dunscaith.errors import DunscaithError
from dunscaith.runtime import takeover
from tests.simulation.machine import Event
from tests.simulation.world import current


def start_successor(history, run, node, attempt):
    """As srun and `runtime.__main__.succeed` do."""
    world, allocation = history.world, Allocation(Handle(id=run.job.id), run.restarts, node)
    world.sleep(0.5)
    if run.state != "RUNNING" or history.slurm.down or node in run.dead_nodes:
        return

    def start(role, work):
        process = history.spawn(role, work)
        process.node, process.on_exit = node, lambda: history.slurm.on_step_change(run)
        run.successors.append(process)
        return process

    def child():
        with suppress(DunscaithError, OSError):
            machine, token = history.batch_machine(run, node), run.job.request.token
            host, record, _ = history.open(run, "successor")
            takeover.take_over(host, record, allocation, token, attempt, machine)
            current().code = 0

    def parent():
        with suppress(DunscaithError, OSError):
            host, record, _ = history.open(run, "shim")
            successor, exited = start("successor", child), Event(world)
            successor.on_exit = exited.set
            exited.wait()
            takeover.see_out(host, record, has_crashed=bool(successor.code))

    # The manual's limit: if both are killed, and every shim too, the nodes stay allocated.
    start("shim", parent).may_crash = False
