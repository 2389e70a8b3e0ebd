"""What can go wrong, and what people can do, at any step of a history."""

from dunscaith.actions import job as job_actions
from dunscaith.engine import record_format as formats
from dunscaith.engine.reconcile import reconcile
from dunscaith.groups.related import hand_over
from dunscaith.groups.service import actions as service_actions
from dunscaith.groups.service.record import services
from dunscaith.records.events import Voided
from tests.simulation import excuses, experiment
from tests.simulation.slurm import UID
from tests.simulation.succession import wake_sentinels

STRAYS = {"task-1.json~": b"{}", "task-7.json": b"", "task-0.json.orig": b"[", "notes": b"x"}


class LaterEvent(Voided):
    """Stands for an event of a later release, and changes nothing."""

    FORMAT = 2


class Faults:
    def __init__(self, history):
        self.history, self.world, self.slurm = history, history.world, history.slurm
        self.random, self.disk = history.world.random, history.disk
        self.of_the_root = [self.full_disk, self.read_only_root, self.absent_root]
        # With no cron, nobody gives an order either.
        self.unattended = [
            *(self.preempt, self.preempt, self.lose_node, self.lose_node, self.lose_chassis),
            *(self.time_limit, self.requeue, self.outage, self.accounts_outage),
            *(self.drop_udp, self.kill_supervisor, self.hang_supervisor),
            *self.of_the_root,
        ]
        self.all = [
            *self.unattended,
            *(self.cancel, self.hold, self.block, self.owners_word, self.owners_word),
            *(self.pause, self.cancel_unlogged, self.send_garbage, self.leave_stray),
            *(self.flicker, self.later_event),
        ]

    # Of the cluster

    def preempt(self):
        if run := self._run("preempted", "RUNNING"):
            grace = self.random.choice([0, 0, 15])
            if run.preempted_at is None:  # Slurm keeps the time at which the first grace began
                run.preempted_at = self.world.time
            for execution in run.executions if grace else ():
                execution.sigterm()
            if grace:
                self.slurm.signal_successors(run)
            self.world.after(grace, self._reclaim, run, self.world.chance(0.5))

    def lose_supervisors_node(self):
        self.lose_node(lambda run: [run.supervisor.node])

    def lose_node(self, among=lambda run: run.nodes):
        if run := self._run("node-lost", "RUNNING"):
            self._lose(run, self.random.choice(among(run)))

    def lose_chassis(self):
        """Lose the supervisor's node together with others, which may be its heirs or spares."""
        if run := self._run("node-lost", "RUNNING"):
            others = [node for node in run.nodes if node != run.supervisor.node]
            count = self.random.randint(min(len(others), 1), len(others))
            for node in (run.supervisor.node, *self.random.sample(others, count)):
                self._lose(run, node)

    def _lose(self, run, node):
        cut = self.world.chance(0.5) and not excuses.no_lease_no_cut.grant(self.history)
        self.world.note(f"{node} is {'cut off' if cut else 'powered off'}")
        run.dead_nodes.add(node)
        run.lost_at.setdefault(node, self.world.time)
        for process in (here := run.processes_on(node)):
            process.cut_off = True
            process.troubles.begin(float("inf"))
        if here:
            self.world.after(excuses.no_lease_no_cut.seconds * cut, self._power_off, run, node)
        for execution in run.executions:
            execution.lose(node, cut)
            self.history.guarantees.on_silence(execution, node)
        if run.script in here:
            wake_sentinels(self.history, run)
        # The first node may boot again before Slurm has marked it down, which ends the job.
        is_fatal = run.script in here and self.world.chance(0.3)
        self.world.after(self.slurm.node_timeout, self.slurm.take_node_out, run, node, is_fatal)

    def end_batch_script(self):
        """As a first node does that comes back after it has been taken over."""
        run = self._run(None, "RUNNING")
        if run and run.supervisor is not run.script:
            run.befall("node-lost")
            self.world.kill(run.script)
            self.slurm.stop(run.job, "FAILED")

    def time_limit(self):
        if run := self._run("time-limit", "RUNNING"):
            self.slurm.stop(run.job, "TIMEOUT", reason="TimeLimit")

    def requeue(self):
        if self.history.terms.requeueable and (run := self._run("requeued", "RUNNING")):
            self.slurm.stop(run.job, "REQUEUED", requeue=True)

    def cancel(self):
        if run := self._run("cancelled", "RUNNING", "PENDING"):
            uid = self.random.choice([0, UID])
            run.befall("user" if uid else "administrator")
            self.slurm.stop(run.job, f"CANCELLED by {uid}")

    def cancel_unlogged(self):
        self.full_disk()
        self.world.after(1, self.cancel)

    def hold(self):
        if run := self._run("held", "RUNNING", "PENDING"):
            run.job.hold = self.random.choice(["JobHeldAdmin", run.job.hold or "JobHeldUser"])
            self.world.after(self._while(), self._release, run.job)

    def block(self):
        if run := self._run("no-capacity", "PENDING"):
            run.job.blocked = True
            self.world.after(self._while(), self._unblock, run.job)

    def outage(self):
        self._begin("the controller is down", self.slurm.down, self.slurm.troubles)

    def accounts_outage(self):
        self._begin("the accounts are down", self.slurm.accounts_down)

    # Of the root

    def full_disk(self):
        self._begin("the disk is full", self.disk.full, self.disk.sick)

    def read_only_root(self):
        self._begin("the root is read-only", self.disk.read_only, self.disk.sick)

    def absent_root(self):
        self._begin("the root is away", self.disk.absent, self.disk.sick)

    def flicker(self):
        self._begin("the root comes and goes between one step and the next", self.history.flickers)

    def pause(self):
        path = self.history.paths.pause_files[0]
        self.disk.put(path, b"", always=True)
        self.world.after(self._while(), self.disk.forget, path)

    def leave_stray(self):
        if (run := self._run(None, "RUNNING")) and run.executions:
            execution, name = run.executions[-1], self.random.choice(list(STRAYS))
            ends = self.history.paths.job(execution.job_id).attempt(execution.attempt).ends
            self.disk.put(ends / name, STRAYS[name])

    # Of the network and the supervisor

    def drop_udp(self):
        if run := self._run(None, "RUNNING"):
            node = self.random.choice(run.nodes)
            self._begin(f"{node} sends no UDP", run.network.dropped[node])

    def send_garbage(self):
        if run := self._run(None, "RUNNING"):
            for socket in run.network.sockets:
                socket.deliver(self.random.choice([b"[" * 2000, b"", b'{"secret": 1}']), ("x", 1))

    def kill_supervisor(self):
        if run := self._run(None, "RUNNING"):
            self.world.crash(self._supervisor(run))

    def hang_supervisor(self):
        if run := self._run("node-lost", "RUNNING"):
            hung = self._supervisor(run)
            self._begin("the supervisor hangs", hung.frozen, hung.troubles, hung.stalls)
            self.world.after(26, self.history.compare_list_with_status)

    # Of people

    def owners_word(self):
        history = self.history
        if history.terms.replicas and self.world.chance(0.7):
            history.act("scale", self._scale, self.random.choice([0, 1, 2]))
            return
        if history.experiment:
            history.act("cancel", history.experiment.give_a_word)
            return
        words = [job_actions.cancel, job_actions.hold, job_actions.release, job_actions.resubmit]
        history.command(self.random.choice(words))

    def update(self):
        def change(host, record):
            if host.root.known_format > 1:
                experiment.update(host, record, self.world)
                reconcile(host, [record])
                hand_over(host, record)

        self.history.command(change)

    def later_event(self):
        if self.history.mixed:
            self.history.command(use_later_event)

    def _scale(self, host, wanted):
        for service in services(host.root):
            service_actions.scale(host, service, wanted)

    def _run(self, truth, *states):
        jobs = [job for job in self.slurm.queue.values() if not job.request.follow_up]
        runs = [job.run for job in jobs if job.run.state in states]
        if not runs:
            return None
        run = self.random.choice(runs)
        if truth:
            run.befall(truth)
            self.world.note(f"fault: {truth} befalls job {run.job.id}")
        return run

    def _supervisor(self, run):
        is_pack = run.job.request.pack
        return self.random.choice([run.script, *run.successors]) if is_pack else run.supervisor

    def _power_off(self, run, node):
        for process in run.processes_on(node):
            self.world.kill(process)
        for execution in run.executions:
            execution.sigkill([node])

    def _reclaim(self, run, requeue):
        if run.state == "RUNNING":
            self.slurm.stop(run.job, "PREEMPTED", requeue and run.job.requeueable)

    def _release(self, job):
        job.hold = None
        job.run.befall("held")
        job.run.befall("released")
        self.slurm.schedule()

    def _unblock(self, job):
        job.blocked = False
        self.slurm.schedule()

    def _begin(self, what, *spells):
        seconds = self._while()
        self.world.note(f"fault: {what} for {seconds} s")
        for each in spells:
            each.begin(seconds)

    def _while(self):
        return self.random.choice(self.history.whiles)


def use_later_event(host, record):
    if host.root.known_format > 1:
        formats.append(host, record, LaterEvent())
