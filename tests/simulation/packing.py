"""A pack as it really goes: its processes on each node, and what each member has of it."""

from contextlib import suppress

from dunscaith.adapter import Allocation, Handle
from dunscaith.errors import DunscaithError
from dunscaith.supervisor.pack import lead, loop
from tests.simulation.world import EPOCH, current


class Share:
    """Stands for the run of one attempt of a packed member, and is equal to the pack's own run."""

    def __init__(self, run, claim):
        self.pack, self.supervisor, self.leader = run, current(), current()
        self.node, self.restarter = claim["supervisorNode"], None
        self.executions, self.preparations, self.own_truths = [], [], {}
        self.out_of_memory = []
        self.deadline = claim["deadline"] and _seconds(claim["deadline"])

    def __getattr__(self, name):
        return getattr(self.pack, name)

    def __eq__(self, other):
        return self.pack is getattr(other, "pack", other)

    def __hash__(self):
        return hash(self.pack)

    def befall(self, truth):
        self.own_truths.setdefault(truth, self.pack.job.world.time)

    @property
    def truths(self):
        """The loss of another node is none of this member's, unless it has ended the whole pack."""
        pack, truths = self.pack, dict(self.pack.truths)
        is_struck = self.node in pack.lost_at or self.supervisor.frozen.spans
        if not (is_struck or pack.state == "NODE_FAIL" or (pack.script.killed and pack.ended_at)):
            truths.pop("node-lost", None)
        if self.supervisor.crashed and self.supervisor is not pack.script:  # its node fell silent
            truths.setdefault("node-lost", self.supervisor.ended_at)
        return self.own_truths | truths

    @property
    def lost_at(self):
        return {node: at for node, at in self.pack.lost_at.items() if node == self.node}

    @property
    def is_near_limit(self):
        return type(self.pack).is_near_limit.fget(self)


def _seconds(text):
    return (EPOCH.fromisoformat(text) - EPOCH).total_seconds()


def lead_pack(history, run, commands):
    """As `runtime.__main__` does for the batch script."""
    with suppress(DunscaithError, OSError):
        host, record, _ = history.open(run, "supervisor")
        machine, token = history.batch_machine(run, run.script.node), run.job.request.token
        allocation = _allocation(run, run.script.node)
        current().code = not lead.lead(host, record, allocation, token, commands, machine)


class OtherNode:
    """The step of a pack's process on another node, as the first node's sees its srun."""

    def __init__(self, history, run, node, heard):
        self.history, self.run, self.node, self.heard = history, run, node, heard
        self.first, self.process = current(), None
        if run.state == "RUNNING" and node not in run.dead_nodes and not history.slurm.down:
            self.process = process = history.spawn("supervisor", self._work)
            process.node, process.step, process.tell = node, "pack", self._tell
            process.on_exit = lambda: history.slurm.on_step_change(run)
            run.successors.append(process)

    def _work(self):
        history, run = self.history, self.run
        with suppress(DunscaithError, OSError):
            host, record, _ = history.open(run, "pack-node")
            machine, token = history.batch_machine(run, self.node), run.job.request.token
            loop.work(host, record, _allocation(run, self.node), token, machine)

    def _tell(self, line):
        if loop.DRAINED in line and not (self.process.cut_off or self.first.cut_off):
            self.heard(line.encode())

    def poll(self):
        if self.node in self.run.dead_nodes:
            return None if self.node in self.run.nodes else 1
        return None if self.process and self.process.alive else 1

    def kill(self):
        if self.node not in self.run.dead_nodes and not self.first.cut_off:
            self.history.world.kill(self.process)

    def wait(self):
        return 0


def say(line):
    """Only another node's output is read by anyone."""
    getattr(current(), "tell", lambda line: None)(line)


def _allocation(run, node):
    return Allocation(Handle(id=run.job.id), run.restarts, node, run.nodes)
