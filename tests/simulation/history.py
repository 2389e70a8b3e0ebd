"""One seeded life of a job, lived by the real engine and the real record."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from greenlet import getcurrent

from dunscaith.adapter import Allocation, Handle
from dunscaith.control import actions
from dunscaith.engine.context import Caller
from dunscaith.engine.delivery import notify, upload
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile_root
from dunscaith.errors import DunscaithError
from dunscaith.policy.evidence import SupervisorReport
from dunscaith.records.events import Author
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import RootPaths
from dunscaith.records.root import Root
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY, secret_files
from dunscaith.runtime.attempts import Attempts, follow_up
from dunscaith.spec.words import Action, Cause
from dunscaith.submitting.create import open_job
from dunscaith.submitting.enqueue import queue
from dunscaith.submitting.plan import Plan
from tests.simulation.disk import SharedDisk
from tests.simulation.faults import Faults
from tests.simulation.guarantees import Broken, Guarantees, require
from tests.simulation.slurm import Client, Slurm
from tests.simulation.tasks import Tasks
from tests.simulation.world import EPOCH, World

STORM = 400
FATES = ("success", "non-zero-exit", "non-zero-exit", "out-of-memory", "launch-failed")


class SimulatedHost(Host):
    def __init__(self, history, role):
        super().__init__(Root(history.paths.directory, role, history.disk))
        self.history, process = history, getcurrent()
        # In containers, hosts and process ids repeat.
        pid = 1 if history.containers else len(history.world.processes) + id(process)
        self.root.author = process.author = Author(role=role, host="host", pid=pid)
        self.root.open_to_act()

    def scheduler(self, record):
        return self.history.client

    def sleep(self, seconds):
        self.history.world.sleep(seconds)

    def has_died(self, author):
        living = [each.author for each in self.history.world.processes if each.alive]
        return self.history.one_host and author not in living


def draw_job(random):
    causes = random.sample(list(Cause), len(Cause))
    choices = [*Action, Action.RESTART, Action.REQUEUE, Action.RESUBMIT, Action.RESUBMIT]
    rules = []
    for _ in range(random.randint(1, 4)):
        on, causes, action = causes[:3], causes[3:], random.choice(choices)
        more = {"budget": random.randint(1, 3)} if action.has_budget else {}
        more |= {"for": "2m"} if action is Action.HOLD and random.random() < 0.5 else {}
        rules.append({"on": [str(cause) for cause in on], "action": str(action), **more})
    resilience = {"spareNodes": random.choice([0, 0, 1])}
    resilience |= {"notify": {"command": ["tell"]}} if random.random() < 0.2 else {}
    return ResolvedJob.model_validate(
        {
            "id": "",
            "name": "x",
            "created": EPOCH,
            "key": "key",
            "command": ["x"],
            "workDir": "/",
            "nodes": random.choice([1, 2]),
            "timeLimit": "0s",
            "launch": {},
            "adapter": "slurm",
            "cluster": "test",
            "options": {},
            "python": "python",
            "rules": rules,
            "resilience": resilience,
            "upload": {"url": "s3://bucket"} if random.random() < 0.2 else None,
            "ttl": "3m" if random.random() < 0.1 else None,
        }
    )


class History:
    """A storm of faults, then calm. An unattended one has no cron, and fewer kinds of fault."""

    def __init__(self, seed):
        world = self.world = World(seed)
        pick = world.random.choice
        self.disk, self.paths = SharedDisk(world), RootPaths(Path("/root"))
        self.job = draw_job(world.random)
        self.slurm = slurm = Slurm(world, self.disk, self._start)
        self.guarantees = Guarantees(world, slurm, self.job)
        self.client, self.faults = Client(slurm, self.guarantees), Faults(self)
        self.disk.on_link, world.on_step = self.guarantees.on_link, self._on_step
        self.unattended = world.chance(0.2) and self.job.policy.wants_follow_up
        self.containers, self.one_host, self.cron = (world.chance(0.5) for _ in range(3))
        self.disk.lying, self.calm = pick([0, 0.2]), False
        self.fault_rate, self.crash_rate = pick([0, 0.003, 0.01]), pick([0, 0.003, 0.02])
        slurm.accounting, slurm.accounts_lag = world.chance(0.7), pick([0, 0, 5, 100])
        slurm.min_job_age, slurm.node_timeout = pick([2, 300]), pick([10, 300])
        slurm.flakiness, slurm.largest_id = pick([0, 0.02, 0.1]), pick([10**6, 10**6, 40])
        if self.unattended:
            self.crash_rate = slurm.flakiness = 0

    def live(self):
        world = self.world
        try:
            for number in range(1 if self.unattended else world.random.randint(1, 2)):
                self._spawn("submit", self._submit, f"{number:026}")
            for _ in range(world.random.randint(0, 6)):
                world.after(world.random.uniform(0, STORM) * world.random.random(), self._fault)
            for _ in range(0 if self.unattended else 5):
                world.after(world.random.uniform(0, STORM) * world.random.random(), self._race)
            world.run(STORM)
            self._calm_down()
        except Broken as broken:
            raise Broken("\n".join([str(broken), str(self.job.rules), *world.trace])) from None
        finally:
            world.end()
        return self.guarantees.met

    def command(self, word):
        def give(host):
            for job_id in host.root.job_ids():
                record = host.root.record(job_id)
                if record.refresh().attempts and not record.state.never_queued:
                    word(host, record)

        self._spawn(word.__name__, give)

    def _calm_down(self):
        self.calm, self.slurm.flakiness = True, 0
        world, guarantees = self.world, self.guarantees
        world.run(7200 if self.unattended else 450)
        if self.unattended:
            require(guarantees.state.state != "running", "nobody sees the job's end")
            require(guarantees.state.state != "pending", "nobody carries the job on")
        for _ in range(40):
            if guarantees.state and guarantees.state.hold:
                self.command(actions.release)
            length = len(world.trace)
            self._spawn("reconcile", reconcile_root)
            world.run(600)
            if len(world.trace) == length and not self.disk.names(self.paths.active):
                break
        guarantees.at_rest(self.disk.names(self.paths.active))

    def _on_step(self, process):
        world, draw = self.world, self.world.random.random()
        if self.calm or draw > self.fault_rate + 2 * self.crash_rate:
            return
        in_attempt = any(t.run.script is process and t.alive for t in self.guarantees.tasks)
        if draw < self.fault_rate:
            world.after(0, self._fault)
            world.sleep(0)
        elif draw < self.fault_rate + self.crash_rate:
            world.kill(process)
        elif not in_attempt:
            world.sleep(world.random.choice([0.5, 5, 20, 120]))

    def _fault(self):
        faults = self.faults.of_the_cluster if self.unattended else self.faults.all
        self.world.random.choice(faults)()
        if not self.unattended and self.world.chance(0.5):
            self.world.after(self.world.random.choice([0, 1, 11, 70]), self._race)

    def _race(self):
        if self.cron:
            self.disk.put(self.paths.watched, b"")
        for _ in range(self.world.random.randint(1, 3)):
            self._spawn("reconcile", reconcile_root)

    def _spawn(self, role, work, *arguments):
        def main():
            with suppress(DunscaithError, OSError):
                work(SimulatedHost(self, role), *arguments)

        return self.world.spawn(role, main)

    def _submit(self, host, job_id):
        job, keys = self.job.model_copy(update={"id": job_id}), {ACCESS_KEY: "a", SECRET_KEY: "b"}
        draft = Plan(job, secret_files(job, self.paths.job(job_id), 1, keys), "", (), (), ())
        record = open_job(host.root, draft)
        if not record.state.finished:
            queue(host, record)

    def _start(self, run):
        if run.job.request.follow_up:
            return self._spawn("follow-up", self._follow_up, run, Handle(id=run.job.id))
        return self._spawn("supervisor", self._supervise, run)

    def _follow_up(self, host, run, own):
        follow_up(host, _record(host, run), Caller(own=own, on_compute=True))

    def _rescue(self, run):
        shim = self._spawn("shim", self._follow_up, run, None)
        self.world.after(self.world.random.choice([1, 15, 400]), self.world.kill, shim)

    def _supervise(self, host, run):
        record, world = _record(host, run), self.world

        def run_attempt(claim, unsettled):
            if run.state != "RUNNING" or run.dead_nodes & {run.nodes[0], *claim.nodes}:
                self.guarantees.on_start(record, claim, None)
                run.truths.add("launch-failed")
                ended = {"terminated": run.terminated, "tasks_dead": True}
                return SupervisorReport(at=world.now(), unheard=claim.nodes, **ended)
            run.tasks = Tasks(self.slurm, run, host.root.record(record.id), claim, self._rescue)
            self.guarantees.on_start(record, claim, run.tasks)
            fate = "success" if self.calm else world.random.choice(FATES)
            return run.tasks.play(fate, world.random.choice([0.5, 10, 40, 90]))

        allocation = Allocation(Handle(id=run.job.id), run.restarts, run.nodes[0])
        token = run.job.request.token
        Attempts(host, record, allocation, token, run_attempt, lambda text: None).run()


def _record(host, run):
    return host.root.record(run.job.request.token.partition("-")[0])


def live(seed):
    """Returns the events, causes and actions that the history met. Raises Broken."""
    history = History(seed)

    def send(context, *status):
        return None if history.world.chance(0.7) else "no answer"

    try:
        with patch.object(notify, "_send", send), patch.object(upload, "_send", send):
            return history.live()
    except Broken as broken:
        raise Broken(f"seed {seed}: {broken}") from None
