"""An attempt's tasks, and the part of the supervisor that watches them."""

import json

from dunscaith.policy.evidence import Failure, Outcome, SupervisorReport, TaskReport
from dunscaith_slurm import tables
from tests.simulation.slurm import KILL_WAIT


class Tasks:
    """One on each node. `rescue` is called for a node whose shim has outlived its supervisor."""

    def __init__(self, slurm, run, record, claim, rescue):
        self.world, self.slurm, self.run = slurm.world, slurm, run
        self.record, self.claim, self.rescue = record, claim, rescue
        self.paths = record.paths.attempt(claim.attempt)
        self.lease = record.job.resilience.node_timeout.total_seconds()
        self.leased = record.job.policy.leased
        self.alive = [node for node in claim.nodes if node not in run.dead_nodes]
        self.heard, self.lost, self.signs = {}, [], ()
        self.signalled_at, self.completed, self.reported = None, False, 0
        self.truths = set()

    def play(self, fate, seconds):
        """Returns the supervisor's report."""
        world, run, terminated_at = self.world, self.run, None
        world.after(seconds, self._meet, fate)
        while len(self.heard) + len(self.lost) < len(self.claim.nodes):
            terminated_at = terminated_at or (world.time if run.terminated else None)
            if terminated_at and world.time >= terminated_at + KILL_WAIT - 3:
                break
            world.sleep(self.lease / 4, wakeable=True)
            if self.record.refresh().attempts[self.claim.attempt - 1].end:
                self._kill_reachable()
                self.lost = [node for node in self.claim.nodes if node not in self.heard]
                world.sleep(self.lease if self.lost else 0)
        return SupervisorReport(
            at=world.now(),
            tasks=tuple(self.heard.values()),
            lost=tuple(self.lost),
            tasks_dead=len(self.heard) + self.leased * len(self.lost) == len(self.claim.nodes),
            terminated=run.terminated,
            signs=self.signs,
        )

    def signal(self):
        if self.signalled_at is None and self.alive:
            self.signalled_at = self.world.now()
            if not self.slurm.down and not self.run.script.cut_off:
                seen = tables.read_queue(self.slurm.squeue(), None)
                [run] = [each for each in seen if each.handle == self.claim.handle]
                self.signs = run.signs if run.restarts == self.claim.restarts else run.earlier_signs
            for node in [node for node in self.alive if node not in self.run.dead_nodes]:
                self._save(node)

    def sigkill(self):
        self.alive = [node for node in self.alive if node in self.run.dead_nodes]

    def lose(self, node, cut):
        """The node is powered off, or is cut off and runs on."""
        if not cut and node in self.alive:
            self.alive.remove(node)
        if node == self.claim.supervisor_node:
            orphans = [each for each in self.alive if each != node]
        else:
            orphans = [node] if node in self.alive else []
            if node in self.claim.nodes and node not in self.heard:
                self.world.after(self.lease + 2, self._give_up, node)
        if self.leased:
            self.world.after(self.lease, self._end_leases, orphans)

    def end_step(self, node):
        """Slurm has given the node up, and kills the step that spans it."""
        if not self.leased and node in self.claim.nodes and node not in (*self.heard, *self.lost):
            self._abandon(node)

    def orphan(self):
        if self.leased:
            self.world.after(self.lease, self._end_leases, list(self.alive))

    def _save(self, node):
        seconds = self.world.random.choice([0, 1, 8, 600])
        self.world.after(seconds, self._end, node, Outcome.EXITED_ZERO, None, self.signalled_at)

    def _meet(self, fate):
        whole = len(self.alive) == len(self.claim.nodes) and not self.run.dead_nodes & {*self.alive}
        if self.signalled_at or not whole:
            return
        self.world.note(f"attempt {self.claim.attempt}: {fate}")
        self.truths.add(fate)
        if fate == "success":
            self.completed = True
            for node in list(self.alive):
                self._end(node, Outcome.EXITED_ZERO)
            return
        node = self.world.random.choice(self.alive)
        if fate == "out-of-memory":
            self.run.out_of_memory.append(self.claim.attempt)
            self.slurm.disk.put(self.paths.step_log, b"task 0: Out Of Memory")
            self.truths.add("non-zero-exit")  # all that a full disk and no accounts leave of it
        failure = Failure(node=node, rank=0, exit_code=1, at=self.world.now(), log="log")
        if fate == "launch-failed":
            self._end(node, Outcome.NOT_STARTED)
        else:
            self._end(node, Outcome.FAILED, failure)
        self._kill_reachable()

    def _is_reachable(self, node):
        sides = {node, self.claim.supervisor_node}
        return self.run.script.alive and (len(sides) == 1 or not sides & self.run.dead_nodes)

    def _kill_reachable(self):
        for node in list(filter(self._is_reachable, self.alive)):
            self._end(node, Outcome.KILLED)

    def _give_up(self, node):
        if self.leased and node not in self.heard and node not in self.lost:
            self._abandon(node)

    def _abandon(self, node):
        self.lost.append(node)
        self._kill_reachable()
        self.world.wake(self.run.script)

    def _end_leases(self, nodes):
        for node in [node for node in nodes if node in self.alive]:
            self._end(node, Outcome.KILLED, orphaned=True)
            if node not in self.run.dead_nodes:
                self.rescue(self.run)
            if self.run.script.alive:
                self.world.after(2, self._give_up, node)

    def _end(self, node, outcome, failure=None, signalled_at=None, orphaned=False):
        if node not in self.alive:
            return
        self.alive.remove(node)
        report = TaskReport(
            task=self.claim.nodes.index(node),
            node=node,
            outcome=outcome,
            failure=failure,
            signalled_at=signalled_at,
            orphaned=orphaned,
        )
        self.reported += not self.slurm.disk.full
        data = json.dumps(report.model_dump(mode="json")).encode()
        self.slurm.disk.put(self.paths.task_report(report.task), data)
        if self._is_reachable(node):
            self.heard[node] = report
            self.world.wake(self.run.script)
