"""One seeded life of a job, lived by the real engine, record, supervisor and shims."""

import itertools
import json
import os
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from dunscaith.actions import job as job_actions
from dunscaith.adapter import Allocation, Handle
from dunscaith.cli.events import sentence
from dunscaith.control import dispatch
from dunscaith.engine.context import Caller
from dunscaith.engine.delivery import notify, upload
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile_root import reconcile_root
from dunscaith.errors import DunscaithError, InternalError, SchedulerError
from dunscaith.groups.related import reconcile_unblocked
from dunscaith.groups.service import actions as service_actions
from dunscaith.groups.service import record as service_record
from dunscaith.groups.service.record import Bounds, services
from dunscaith.groups.service.sync import sync_services
from dunscaith.groups.sweep import actions as sweep_actions
from dunscaith.groups.sweep import members
from dunscaith.query import listing
from dunscaith.query import sweep as sweep_status
from dunscaith.query.status import present
from dunscaith.records.events import Author, parse_event
from dunscaith.records.lookup import read_jobs
from dunscaith.records.paths import RootPaths
from dunscaith.records.root import Root
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY, secret_files
from dunscaith.records.summary import Summary
from dunscaith.records.sweep import Sweep
from dunscaith.submitting.create import open_job
from dunscaith.submitting.enqueue import follow_up_warning, queue
from dunscaith.submitting.plan import Plan
from dunscaith.supervisor import node_code, script_config, supervise, takeover
from dunscaith.supervisor.batch_script import PartCommand
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.pack import lead, loop, member, worker
from dunscaith_slurm import script
from tests.simulation import excuses, unattended
from tests.simulation.disk import SharedDisk
from tests.simulation.execution import FATES, HANGS, Execution, job_of
from tests.simulation.experiment import Experiment
from tests.simulation.faults import Faults
from tests.simulation.guarantees import Guarantees
from tests.simulation.machine import Event, Machine
from tests.simulation.memo import memos
from tests.simulation.packing import OtherNode, lead_pack, say
from tests.simulation.preparation import CleanUp, Preparation
from tests.simulation.script_execution import Script, ScriptExecution
from tests.simulation.slurm import Client, Slurm
from tests.simulation.succession import RollCall
from tests.simulation.terms import Terms
from tests.simulation.world import Broken, Spells, World, current, require

STORM = 300
# A fault can start a process, whose steps can bring more faults.
MOST_FAULTS = 25
COMMANDS = [PartCommand(["srun"], ["x"])]
NO_READER = SimpleNamespace(join=lambda seconds: None)
# One seed in so many has a batch job.
SCRIPTS_EVERY = 8
# And one in so many has a packed sweep, if its site has room for a sweep.
PACKS_EVERY = 12
# One in so many has sweeps that gain members, or that follow each other member by member.
FOLLOWERS_EVERY = 24
SECRETS = {ACCESS_KEY: "a", SECRET_KEY: "b", "S": "c"}


class StaleWay:
    """The scheduler as a job reaches it whose PATH no longer has its commands."""

    def __getattr__(self, name):
        raise SchedulerError("squeue cannot be run")


class SimulatedHost(Host):
    def __init__(self, history, role):
        super().__init__(Root(history.paths.directory, role, history.disk))
        self.history, process = history, current()
        if process:
            # In containers, hosts and process ids repeat.
            pid = 1 if history.containers else int(process.name.rpartition(".")[2])
            self.root.author = process.author = Author(role=role, host="host", pid=pid)
            if process.node and role in ("successor", "shim"):
                pid = int(process.name.rpartition(".")[2])
                self.root.author = process.author = Author(role=role, host=process.node, pid=pid)
        self.root.known_format = process.known_format if process else 3
        self.root.open_to_act()

    def _connect(self, record, connection):
        return StaleWay() if connection else self.history.client

    def known_format(self, python):
        return self.history.installed_format

    def monotonic(self):
        return self.history.world.time

    def sleep(self, seconds):
        self.history.world.sleep(seconds)

    def has_died(self, author):
        living = [each.author for each in self.history.world.processes if each.alive]
        is_seen = self.history.one_host if author.host == "host" else self._is_on(author.host)
        return is_seen and author not in living

    def _is_on(self, node):
        return current() is not None and current().node == node


class History:
    """A storm of faults, then calm. An unattended one has no cron, and nobody who reconciles.

    `tune` may change what the seed has drawn, to aim the history at one kind of fault.
    """

    def __init__(self, seed, tune=lambda history: None):
        world = self.world = World(seed)
        pick, chance = world.random.choice, world.chance
        self.disk, self.paths, self.terms = (
            SharedDisk(world),
            RootPaths(Path("/root")),
            Terms(world),
        )
        self.slurm = slurm = Slurm(world, self.disk, self._start)
        self.guarantees = Guarantees(self)
        self.client, self.faults = Client(slurm, self.guarantees), Faults(self)
        self.disk.on_link, world.on_step = self.guarantees.on_link, self._on_step
        self.unattended = chance(0.25) and not self.terms.replicas
        self.containers, self.one_host, self.cron = (chance(0.5) for _ in range(3))
        # Two releases share the root, and the jobs' own Python is upgraded on the way.
        self.mixed = chance(0.1) and not (self.unattended or self.terms.prepares)
        # A newer job whose way to the scheduler has gone stale.
        self.neighbour = "Z" * 26 if chance(0.05) and not self.unattended else None
        self.disk.lying, self.calm = pick([0, 0.2]), False
        self.fault_rate, self.crash_rate = pick([0, 0.003, 0.01]), pick([0, 0.003, 0.02])
        slurm.accounting, slurm.accounts_lag = chance(0.7), pick([0, 0, 5, 100])
        slurm.min_job_age, slurm.node_timeout = pick([2, 300]), pick([10, 100])
        slurm.flakiness, slurm.largest_id = pick([0, 0.02, 0.1]), pick([10**6, 10**6, 40])
        self.cgroups = chance(0.8)
        is_plain = not (self.mixed or self.neighbour or self.terms.replicas)
        slurm.rule = pick([None] * 8 + ["one-job", "no-sbatch"]) if is_plain else None
        is_plain = is_plain and slurm.rule != "no-sbatch"
        self.experiment = Experiment(self) if is_plain and chance(0.15) else None
        self.kinds = self.faults.unattended if self.unattended else self.faults.all
        if chance(0.3):  # some faults do harm only together
            self.kinds = [*world.random.sample(self.kinds, 2), pick(self.faults.of_the_root)]
        self.kinds = self.kinds + [self.faults.later_event] * len(self.kinds) * self.mixed
        self.ambush_rate = pick([0, 0.2, 0.5])
        # In seconds: a command's life, how much later its other ranks finish, and an outage.
        self.lengths, self.lags = [0.5, 0.5, 5, 5, 25, 70], [0, 0, 0, 1, 30]
        self.whiles = [0.01, 2, 30, 30, 400]
        self.fates = FATES + HANGS * self.terms.stalls
        # What a process exits with when it has been told to stop.
        self.stopped_code = pick([0, 0, 143])
        self.updates = chance(0.2) and not self.unattended
        self.kinds = self.kinds + [self.faults.update] * (len(self.kinds) // 3) * self.updates
        if self.terms.takes_over and chance(0.7):
            self._aim_at_supervisors()
        # Whether `submit` finds a limit on the count of jobs before it records the job.
        self.same_job = self.unattended or chance(0.5)
        if seed % SCRIPTS_EVERY == SCRIPTS_EVERY - 1 and not self.terms.replicas:
            self.terms.is_script, self.terms.spares = True, 0
            self.mixed, self.cgroups = False, True
            self.kinds = [each for each in self.kinds if each != self.faults.later_event] or [bool]
        if seed % PACKS_EVERY == 0 and is_plain:
            self.pack()
        if seed % FOLLOWERS_EVERY == 2 and is_plain:
            self.follow()
        tune(self)
        self.is_packed = bool(self.experiment and self.experiment.packed)
        self.is_newest = (
            self.terms.is_script
            or self.is_packed
            or bool(self.experiment and self.experiment.grows)
        )
        self.same_job = self.same_job and slurm.rule == "one-job"
        slurm.cgroups = self.cgroups
        is_changed = self.updates and not self.mixed
        self.is_new = bool(self.terms.prepares or self.experiment or self.same_job or is_changed)
        self.installed_format = 3 if self.is_newest else 1 + self.is_new
        self.submits, self._faults_left, self.excused = [], MOST_FAULTS, Counter()
        self.flickers = Spells(world)

    def pack(self):
        """Make this the history of a packed sweep."""
        pick = self.world.random.choice
        self.terms.nodes, self.terms.spares, self.slurm.per_node = 1, 0, pick([1, 2, 2])
        self.slurm.rule = pick([None, None, "one-job"])
        self.experiment = experiment = Experiment(self)
        experiment.shape = pick(["sweep", "sweep", "sweep job", "job sweep", "sweep each"])
        experiment.grows = True
        experiment.packed, experiment.size, experiment.max_running = (
            True,
            pick([3, 6]),
            pick([2, 4]),
        )

    def follow(self):
        """Make this the history of a sweep that another follows, and that both may grow."""
        self.experiment = Experiment(self)
        self.experiment.shape, self.experiment.grows = "sweep each", True
        self.kinds = self.kinds + [self.faults.owners_word] * (0 if self.unattended else 6)

    def live(self):
        world = self.world
        try:
            is_alone = self.unattended or self.terms.replicas or self.experiment
            for number in range(1 if is_alone else world.random.randint(1, 2)):
                self.submits.append(self.act("submit", self._submit, f"{number:026}"))
            if self.neighbour:
                self.act("neighbour", self._open_neighbour)
            if self.mixed:
                world.after(self._moment(), setattr, self, "installed_format", 2)
            for _ in range(world.random.randint(0, 6)):
                world.after(self._moment(), self._fault)
            for _ in range(0 if self.unattended else 4):
                world.after(self._moment(), self._race)
            world.run(STORM)
            self._calm_down()
        finally:
            world.end()
        return self

    def draw_fate(self):
        """What the next attempt's command will do, and after how many seconds."""
        pick = self.world.random.choice
        if self.calm:
            return "success", 0.5
        return pick(self.fates), pick(self.lengths)

    def ambush(self, seconds):
        """Something is to happen in so many seconds, and a fault may come just around it."""
        if self.world.chance(self.ambush_rate):
            offset = self.world.random.choice([-4, -0.2, -0.2, 0.1, 0.35, 2])
            self.world.after(max(seconds + offset, 0), self._fault)

    def spawn(self, role, work):
        process = self.world.spawn(role, work)
        on_login_node = role not in ("supervisor", "successor", "follow-up", "shim")
        newer = self.is_new or (self.mixed and (self.calm or self.world.chance(0.6)))
        on_login_node &= not self.is_newest
        process.known_format = 1 + newer if on_login_node else self.installed_format
        return process

    def act(self, role, work, *arguments):
        """Run a command on a login node."""

        def main():
            with suppress(DunscaithError, OSError):
                work(SimulatedHost(self, role), *arguments)

        return self.spawn(role, main)

    def reconcile(self):
        self.act("reconcile", _reconcile)

    def command(self, word):
        def give(host):
            for job_id in (each for each in host.root.job_ids() if each != self.neighbour):
                record, since = host.root.record(job_id), self.world.time
                if not record.refresh().attempts or record.state.never_queued:
                    continue
                try:
                    word(host, record)
                except (DunscaithError, OSError):
                    if word is job_actions.cancel:
                        self.guarantees.on_failed_cancel(job_id, since)

        self.act(word.__name__, give)

    def batch_machine(self, run, node):
        return Machine(run.network, node, partial(self._start_child, run))

    def _start_child(self, run, argv, environment, heard, stdin=None):
        options, reader = dict(word.partition("=")[::2] for word in argv), NO_READER
        if "--job-name" not in options:
            return Script(self, run, argv[-1]), reader
        if options["--job-name"] == "roll-call":
            return RollCall(self, run, options["--nodelist"]), None
        if options["--job-name"] == "pack":
            return OtherNode(self, run, options["--nodelist"], heard), None
        if run.job.request.pack:
            run = self.guarantees.shares[job_of(argv[-1]), attempt_of(argv[-1])]
        if "attempt-" not in options["--job-name"]:
            step = CleanUp if options["--job-name"] == "cleanUpNode" else Preparation
            return (step(self, run, options, argv[-1], heard),) * 2
        kind = ScriptExecution if self.terms.is_script else Execution
        return kind(self, run, options, argv[-1], heard), reader

    def rescue(self, run):
        with suppress(DunscaithError, OSError):
            self._follow_up(run, "shim", None)

    def compare_list_with_status(self):
        """Both at one instant, and with no bad luck between them."""
        if self.disk.sick or self.disk.get(self.paths.format)[0] is None:
            return
        flakiness, self.slurm.flakiness = self.slurm.flakiness, 0
        host = SimulatedHost(self, "list")
        listed = {row.id: row.state for row in listing.list_jobs([host], listing.Selection())}
        records = read_jobs(host.root, listed)[0]
        sweeps = [
            sweep_status.present_sweep(host, Sweep(host.root, each))[0]
            for each in records
            if each.job.sweep
        ]
        for status in (*present(host, [each for each in records if not each.job.sweep]), *sweeps):
            require(listed[status.id] == status.state, "list and status disagree")
        self.slurm.flakiness = flakiness

    def _aim_at_supervisors(self):
        """A takeover needs an attempt that outlasts a lease."""
        faults = self.faults
        aimed = [faults.lose_supervisors_node] * 2 + [faults.end_batch_script]
        aimed += [faults.lose_chassis, faults.hang_supervisor, faults.drop_udp]
        self.kinds = self.kinds + aimed * (len(self.kinds) // 4 + 1)
        self.lengths, self.fault_rate = [5, 70, 70, 200], min(self.fault_rate, 0.003)
        self.crash_rate = min(self.crash_rate, 0.003)

    def _moment(self):
        return self.world.random.uniform(0, STORM) * self.world.random.random() ** 2

    def _calm_down(self):
        self.calm, self.slurm.flakiness = True, 0
        if self.unattended:
            unattended.see_out(self)
        else:
            self.world.run(450)
        self._attend()
        left = [job for job in self.slurm.all if not job.is_over]
        if left and all(excuses.held_twin_out_of_sight.grant(self, job) for job in left):
            self.disk.put(self.paths.job(self.neighbour).connection, b"{}")
            self.neighbour = None
            self.reconcile()
            self.world.run(excuses.held_twin_out_of_sight.seconds)
            require(all(job.is_over for job in left), "a job is left in the queue")
            self._attend()
        self.guarantees.at_rest(self._markers())

    def _attend(self):
        """Reconcile, and release what is held, until nothing more happens."""
        world = self.world
        for _ in range(40):
            if any(each.open for each in self.guarantees.ledgers.values()):
                self.command(release if self.open_jobs() else dispatch.cancel)
            if self.terms.replicas:
                self.act("down", self._take_down)
            length = len(world.trace)
            self.reconcile()
            world.run(600)
            if len(world.trace) == length and not self._markers():
                break

    def open_jobs(self):
        """Return the unfinished jobs, less those that wait for a job that has escalated."""
        ids = [job_id for job_id, ledger in self.guarantees.ledgers.items() if ledger.open]
        return [i for i in ids if not (self.experiment and self.experiment.is_left_to_a_person(i))]

    def _markers(self):
        names = self.disk.names(self.paths.active)
        return [name for name in names if name.partition(".")[0] != self.neighbour]

    def _on_step(self, process):
        world, draw = self.world, self.world.random.random()
        if self.flickers:
            world.sleep(0.001)
            for spells in (self.disk.absent, self.disk.sick) if world.chance(0.1) else ():
                spells.begin(0.0005)
        if self.calm or draw > self.fault_rate + 2 * self.crash_rate:
            return
        if draw < self.fault_rate:
            world.after(0, self._fault)
            world.sleep(0)
        elif draw < self.fault_rate + self.crash_rate:
            # A submit has so many steps that most histories would otherwise end with it.
            if process.may_crash and (not process.name.startswith("submit") or world.chance(0.3)):
                world.crash(process)
        else:
            process.troubles.begin(seconds := world.random.choice([0.5, 5, 20, 120]))
            process.stalls.begin(seconds)
            world.sleep(seconds)

    def _fault(self):
        if self.calm or self._faults_left == 0:
            return
        self._faults_left -= 1
        self.world.random.choice(self.kinds)()
        if not self.unattended and self.world.chance(0.4):
            self.world.after(self.world.random.choice([0, 1, 11, 70]), self._race)

    def _race(self):
        if self.cron:
            self.disk.put(self.paths.clock, b"")  # which makes the root's directory, if need be
            self.disk.put(self.paths.watcher("test"), b"")
        for _ in range(self.world.random.choice([1, 1, 2, 3])):
            self.reconcile()

    def private(self, job, connection=()):
        paths = self.paths.job(job.id)
        plain = {paths.environment: {}, paths.notify_urls: {}, paths.connection: dict(connection)}
        plain |= {paths.limits: {}, paths.written: {}} if self.experiment else {}
        return plain | secret_files(job, paths, 1, SECRETS)

    def _submit(self, host, job_id):
        job = self.job(job_id, key=None if self.terms.replicas else "key")
        if self.experiment:
            self.experiment.submit(host)
        elif self.terms.replicas:
            bounds = Bounds(name="x", min=1, max=2, cool_down="1m")
            service_actions.launch(host, Plan(job, self.private(job), "", (), (), ()), bounds)
        else:
            queue(host, record := open_job(host.root, job, self.private(job)))
            if follow_up_warning(host, record) and not self.slurm.rule:
                return
        current().code = 0

    def job(self, job_id, is_sweep=False, **more):
        wants_follow_up = self.terms.needs_no_cron or is_sweep or more.get("after")
        return self.terms.job(job_id, sameJob=bool(self.same_job and wants_follow_up), **more)

    def _open_neighbour(self, host):
        job = self.terms.job(self.neighbour, key="another", ttl=None)
        open_job(host.root, job, self.private(job, {"PATH": "/gone"}))

    def _take_down(self, host):
        for service in services(host.root):
            service_actions.take_down(host, service)

    def _start(self, run):
        run.grace = self.terms.grace
        if run.job.request.follow_up:
            return self.spawn("follow-up", lambda: self._follow_up_script(run))
        if run.job.request.pack:
            return self.spawn("supervisor", lambda: lead_pack(self, run, COMMANDS))
        return self.spawn("supervisor", lambda: self._supervise(run))

    def open(self, run, role):
        """As `runtime.__main__` does."""
        if self.disk.read(self.paths.format) is None:
            raise DunscaithError("this node cannot see the record root")
        host = SimulatedHost(self, role)
        record = host.root.record(run.job.request.token.partition("-")[0])
        return host, record, record.job

    def _follow_up(self, run, role, own):
        host, record, _ = self.open(run, role)
        follow_up(host, record, Caller(own=own, on_compute=True))

    def _follow_up_script(self, run):
        """Loop as the batch script does, which the cluster tests run for real.

        A crash strikes the Python that the loop runs. If that cancels its own job, it is the one
        that has KillWait to finish.
        """

        def python():
            with suppress(DunscaithError, OSError):
                self._follow_up(run, "follow-up", Handle(id=run.job.id))
                current().code = 0

        def requeue(state):
            may_restart = run.restarts < script.MOST_FOLLOW_UP_RESTARTS
            for _ in range(script.MOST_REQUEUE_CALLS * may_restart):
                with suppress(SchedulerError):
                    self.client.confirm()
                    if run.state == state:
                        self.slurm.stop(run.job, "REQUEUED", requeue=True)
                    return
                self.world.sleep(script.REQUEUE_PAUSE)

        began, current().may_crash = self.world.time, False
        run.on_time_out = lambda: self.world.start_thread(run.script, lambda: requeue("TIMEOUT"))
        while self.world.time - began < script.FOLLOW_UP_RETRY_TIMEOUT:
            child, exited = self.spawn("follow-up", python), Event(self.world)
            child.on_exit = exited.set
            run.children.append(child)
            exited.wait()
            if not child.code or run.state != "RUNNING":
                current().code = child.code
                return
            self.world.sleep(5)
        requeue("RUNNING")

    def _supervise(self, run):
        try:
            host, record, _ = self.open(run, "supervisor")
        except (DunscaithError, OSError):
            return
        machine = self.batch_machine(run, run.script.node)
        allocation = Allocation(Handle(id=run.job.id), run.restarts, run.script.node)
        token = run.job.request.token
        current().code = not supervise.supervise(host, record, allocation, token, COMMANDS, machine)


def attempt_of(config):
    return int(config.split("-")[-2])


def release(host, record):
    if record.state.hold:
        dispatch.release(host, record)


def _reconcile(host):
    results = reconcile_root(host)
    reconcile_unblocked(host, results)
    list(sync_services(host, results))


def _stand_ins(history):
    """For what would leave the simulation: a notifier, an upload, a real file or a random id."""
    world, disk, guarantees, ids = (
        history.world,
        history.disk,
        history.guarantees,
        itertools.count(5),
    )

    def tell(context, status):
        if not world.chance(0.7):
            return "no answer"
        return guarantees.on_told(status.id, context.record.events[-1].change)

    def send(context):
        return guarantees.on_upload(context.record.id) if world.chance(0.7) else "no answer"

    def read_summary(directory):
        content = json.loads(disk.get(f"{directory}/summary.json")[0] or "{}")
        later = disk.get(f"{directory}/events/{content.get('version', 0) + 1:06}.json")[0]
        is_known = content.pop("format", 1) <= getattr(current(), "known_format", 3)
        return Summary(**content) if content and is_known and not later else None

    def internal_error(self, message):
        raise Broken(f"a pass crashes: {message}")

    # With one file, a new script in the package does not change every seed's history.
    yield patch.object(node_code, "read_code", lambda: {node_code.SHIM: b""})
    yield patch.object(node_code, "_digest", lambda: "code")
    yield patch.object(script_config, "_link_relays", lambda *arguments: None)
    yield patch.dict(os.environ, SLURM_JOB_ID="1", SLURMD_NODENAME="n", SLURM_JOB_USER="u")
    yield patch.object(notify, "_send", tell)
    yield patch.object(upload, "_send", send)
    yield patch.object(supervise, "say", lambda message: None)
    yield patch.object(takeover, "say", lambda message: None)
    if history.experiment:
        yield patch.object(sweep_actions, "plan_new_members", history.experiment.plan_new_members)
    yield from (patch.object(each, "say", say) for each in (lead, loop, member))
    yield patch.object(
        worker, "say", lambda message: require(False, f"a member's thread: {message}")
    )
    yield patch.object(listing, "read_summary", read_summary)
    yield patch.object(service_record, "ULID", lambda: f"{next(ids):026}")
    yield patch.object(members, "ULID", lambda: f"{next(ids):026}")
    yield patch.object(sweep_status, "read_summary", read_summary)
    yield patch.object(InternalError, "__init__", internal_error)


def _line(entry):
    if isinstance(entry, str):
        return entry
    time, who, job, number, data = entry
    return f"{time:8.2f} {who:<14} {job}/{int(number)}: {sentence(parse_event(data))}"


def live(seed, tune=lambda history: None):
    """Live a history and return it. If it breaks a guarantee, raise its trace as AssertionError."""
    history = History(seed, tune)
    try:
        with ExitStack() as stack:
            for stand_in in (*_stand_ins(history), *memos()):
                stack.enter_context(stand_in)
            return history.live()
    except Broken as broken:
        lines = [
            f"seed {seed}: {broken}",
            f"{history.terms}, {history.slurm.rule}",
            history.experiment.shape if history.experiment else "one job",
            *map(_line, history.world.trace),
        ]
        raise AssertionError("\n".join(lines)) from broken
