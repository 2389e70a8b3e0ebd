"""The steps that carry a job with spares on: sentinels, successors and the roll call."""

from contextlib import suppress
from functools import partial

from dunscaith.adapter import Allocation, Handle
from dunscaith.errors import DunscaithError
from dunscaith.supervisor import takeover
from dunscaith.supervisor.sentinel import Sentinel
from dunscaith_slurm import sentinels
from tests.simulation.machine import Event
from tests.simulation.world import current


def start_successor(history, run, node, attempt):
    """As srun and `supervisor.main._run_successor` do."""
    world, allocation = history.world, Allocation(Handle(id=run.job.id), run.restarts, node)
    world.sleep(0.5)
    if run.state != "RUNNING" or history.slurm.down or node in run.dead_nodes:
        return

    def start(role, work):
        process = history.spawn(role, work)
        process.node, process.on_exit = node, lambda: history.slurm.on_step_change(run)
        process.step = "supervisor"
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
            takeover.after_successor_exit(host, record, has_crashed=bool(successor.code))

    start("shim", parent)


def wake_sentinels(history, run):
    """Do as the batch script's shells do when its node falls silent."""
    for node in run.nodes if run.job.request.spare_nodes else ():
        history.world.after(sentinels.SILENCE, _loop, history, run, node)


def _loop(history, run, node):
    history.world.after(sentinels.DELAY, _start_sentinel, history, run, node)


def _start_sentinel(history, run, node):
    if run.state != "RUNNING" or node in run.dead_nodes:
        return
    allocation = Allocation(Handle(id=run.job.id), run.restarts, node, run.nodes)

    def work():
        with suppress(DunscaithError, OSError):
            machine = history.batch_machine(run, node)
            host, record, _ = history.open(run, "shim")
            start = partial(start_successor, history, run, node)
            sentinel = Sentinel(host, record, allocation, run.job.request.token, start)
            sentinel.run(machine, lambda: False)

    def exited():
        history.slurm.on_step_change(run)
        if not (process.machine and process.machine.terminated_at):
            _loop(history, run, node)

    process = history.spawn("shim", work)
    process.node, process.on_exit, process.step = node, exited, "sentinel"
    run.successors.append(process)


class RollCall:
    """An empty step on one node, as the supervisor sees its srun."""

    def __init__(self, history, run, node):
        self.code, self.run, self.node, self.slurm = None, run, node, history.slurm
        history.world.after(0.2, self._end)

    def _end(self):
        if self.run.state != "RUNNING" or self.node not in self.run.nodes or self.slurm.down:
            self.code = 1
        elif self.node not in self.run.dead_nodes:
            self.code = 0

    def poll(self):
        return self.code

    def kill(self):
        pass

    def wait(self):
        return self.code
