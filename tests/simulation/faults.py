"""What can go wrong, and what people can do, at any step of a history."""

from dunscaith.control import actions
from tests.simulation.slurm import UID


class Faults:
    def __init__(self, history):
        self.history, self.world, self.slurm = history, history.world, history.slurm
        self.random = history.world.random
        self.of_the_cluster = [self.preempt, self.lose_node, self.time_limit, self.requeue]
        self.all = [
            *self.of_the_cluster,
            *(self.cancel, self.hold, self.block, self.owners_word, self.owners_word),
            *(self.outage, self.accounts_outage, self.full_disk, self.pause),
        ]

    def preempt(self):
        if run := self._run("preempted", "RUNNING"):
            run.preempted_at, grace = self.world.time, self.random.choice([0, 0, 15])
            if grace and run.tasks:
                run.tasks.signal()
            self.world.after(grace, self._reclaim, run, self.world.chance(0.5))

    def lose_node(self):
        if run := self._run("node-lost", "RUNNING"):
            node = self.random.choice(run.nodes)
            # Without a lease nothing can stop a node that is cut off, as the manual says.
            cut = self.history.job.policy.leased and self.world.chance(0.5)
            self.world.note(f"{node} is {'cut off' if cut else 'powered off'}")
            run.dead_nodes.add(node)
            if node == run.nodes[0]:
                run.script.cut_off = True
                self.world.after(900 if cut else 0, self.world.kill, run.script)
            if run.tasks:
                run.tasks.lose(node, cut)
            self.world.after(self.slurm.node_timeout, self.slurm.take_node_out, run, node)

    def time_limit(self):
        if run := self._run("time-limit", "RUNNING"):
            self.slurm.stop(run.job, "TIMEOUT", reason="TimeLimit")

    def requeue(self):
        if self.history.job.policy.requeueable and (run := self._run("requeued", "RUNNING")):
            self.slurm.stop(run.job, "REQUEUED", requeue=True)

    def cancel(self):
        if run := self._run("cancelled", "RUNNING", "PENDING"):
            uid = self.random.choice([0, UID])
            run.truths.add("user" if uid else "administrator")
            self.slurm.stop(run.job, f"CANCELLED by {uid}")

    def hold(self):
        if run := self._run("held", "RUNNING", "PENDING"):
            run.job.hold = self.random.choice(["JobHeldAdmin", run.job.hold or "JobHeldUser"])
            self._for_a_while(lambda: self._release(run.job))

    def block(self):
        if run := self._run("no-capacity", "PENDING"):
            run.job.blocked = True
            self._for_a_while(lambda: (setattr(run.job, "blocked", False), self.slurm.schedule()))

    def owners_word(self):
        word = self.random.choice([actions.cancel, actions.hold, actions.release, actions.resubmit])
        self.history.command(word)

    def outage(self):
        self._switch(self.slurm, "down")

    def accounts_outage(self):
        self._switch(self.slurm, "accounts_down")

    def full_disk(self):
        self._switch(self.history.disk, "full")

    def pause(self):
        disk, path = self.history.disk, self.history.paths.pause_files[0]
        disk.put(path, b"")
        self._for_a_while(lambda: disk.remove(path))

    def _run(self, truth, *states):
        jobs = [job for job in self.slurm.queue.values() if not job.request.follow_up]
        runs = [job.run for job in jobs if job.run.state in states]
        if not runs:
            return None
        run = self.random.choice(runs)
        run.truths.add(truth)
        self.world.note(f"fault: {truth} befalls job {run.job.id}")
        return run

    def _reclaim(self, run, requeue):
        if run.state == "RUNNING":
            self.slurm.stop(run.job, "PREEMPTED", requeue and run.job.requeueable)

    def _release(self, job):
        job.hold = None
        job.run.truths |= {"held", "released"}
        self.slurm.schedule()

    def _switch(self, thing, name):
        self.world.note(f"fault: {name}")
        setattr(thing, name, True)
        self._for_a_while(lambda: setattr(thing, name, False))

    def _for_a_while(self, undo):
        self.world.after(self.random.choice([0.01, 2, 30, 400]), undo)
