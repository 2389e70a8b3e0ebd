"""A scheduler in memory that behaves as Slurm does. Its answers go through the real parsers."""

import itertools
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dunscaith.adapter import (
    DryRun,
    Handle,
    Rebuff,
    Request,
    Room,
    Scheduler,
    SubmitError,
    SubmitLimit,
    Survey,
)
from dunscaith.errors import SchedulerError
from dunscaith_slurm import script, tables
from tests.simulation.machine import Network
from tests.simulation.world import EPOCH, Spells, current, require

UID = 1000
NODES = ("n1", "n2", "n3", "n4")
KILL_WAIT = 10
# Seconds between the controller's looks for jobs that are out of time.
LIMIT_PERIOD = 30
NOTICES = {
    "PREEMPTED": " DUE TO PREEMPTION",
    "TIMEOUT": " DUE TO TIME LIMIT",
    "NODE_FAIL": " DUE TO NODE FAILURE",
    "REQUEUED": " DUE TO JOB REQUEUE",
}


@dataclass(eq=False)
class Run:
    """One start of a job's batch script. `truths` says when each cause really befell it."""

    job: "Job"
    restarts: int
    nodes: tuple = ()
    state: str = "PENDING"
    reason: str = "None"
    started_at: float | None = None
    preempted_at: float | None = None
    ended_at: float | None = None
    deadline: float | None = None
    script: object = None
    # The processes that a follow-up job's script has started.
    children: list = field(default_factory=list)
    # Those that would take a supervisor's place, and those that see them out.
    successors: list = field(default_factory=list)
    network: object = None
    executions: list = field(default_factory=list)
    # The scripts of a batch job's attempts.
    scripts: list = field(default_factory=list)
    preparations: list = field(default_factory=list)
    dead_nodes: set = field(default_factory=set)
    # By node: when it was lost, and when Slurm took it out of an allocation that went on.
    lost_at: dict = field(default_factory=dict)
    taken_out_at: dict = field(default_factory=dict)
    # Whoever has last decided to restart in it, and when.
    restarter: object = None
    restarted_at: float | None = None
    out_of_memory: list = field(default_factory=list)
    truths: dict = field(default_factory=dict)
    # Slurm has written why it ended into the batch log.
    logged_at: float | None = None
    # The line that parts it from the run before reached the batch log.
    announced: bool = False
    # Seconds before its limit at which the command is warned.
    grace: float = 0
    # The trap of a follow-up job's script.
    on_time_out: Callable = lambda: None

    def befall(self, truth):
        self.truths.setdefault(truth, self.job.world.time)

    @property
    def is_near_limit(self):
        runs_on = self.ended_at is None or (self.script and self.supervisor.cut_off)
        last = self.job.world.time if runs_on else self.ended_at + KILL_WAIT
        return self.deadline is not None and last >= self.deadline - self.grace - 1

    @property
    def is_busy(self):
        shims = (item for each in self.executions for item in each.shims.items())
        shims = (*shims, *((each.node, each) for each in self.successors))
        shims = (*shims, *((each.node, each.shim) for each in self.scripts))
        return any(shim.alive for node, shim in shims if node not in self.dead_nodes)

    @property
    def supervisor(self):
        """The latest that has launched anything."""
        is_own = self.executions and not self.job.request.pack
        return self.executions[-1].supervisor if is_own else self.script

    @property
    def leader(self):
        """The supervisor that may claim the next attempt, or a follow-up job's last Python."""
        return self.restarter or (self.children[-1] if self.children else self.script)

    def processes_on(self, node):
        return [each for each in (self.script, *self.successors) if each.node == node]


@dataclass(eq=False)
class Job:
    world: object
    id: str
    request: Request
    eligible_at: float
    requeueable: bool
    hold: str | None = None
    blocked: bool = False
    note: str = ""
    # It starts when one of these is over.
    after: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    # The run that is COMPLETING.
    ending: Run | None = None

    @property
    def run(self):
        return self.runs[-1]

    @property
    def name(self):
        token = self.request.token
        return (
            script.noted_name("x", token, self.note)
            if self.note
            else f"x{'.pack' * bool(self.request.pack)}.{token}"
        )

    @property
    def is_over(self):
        return self.run.ended_at is not None and self.ending is None


class Slurm:
    """The controller. `start` is given each run that gets its nodes, and returns its process."""

    def __init__(self, world, disk, start):
        self.world, self.disk, self.start = world, disk, start
        self.queue, self.all = {}, []
        self.accounting, self.accounts_lag, self.min_job_age = True, 0, 300
        self.node_timeout, self.largest_id, self.cgroups = 300, 10**6, True
        # The site's rule, if it has one: "one-job" or "no-sbatch".
        self.rule = None
        # How many of a pack's members fit on a node.
        self.per_node = 2
        self.down, self.accounts_down = Spells(world), Spells(world)
        # Also the single calls that failed.
        self.troubles = Spells(world)
        # How likely a call is to fail.
        self.flakiness = 0.0
        self._ids = itertools.count()

    def accept(self, request):
        require(len(self.queue) < self.largest_id, "the queue is flooded")
        number = next(i for n in self._ids if (i := str(n % self.largest_id + 1)) not in self.queue)
        eligible_at = self.world.time + request.delay_seconds
        job = Job(self.world, number, request, eligible_at, request.requeueable)
        job.hold = "JobHeldUser" if request.held else None
        self.make_wait(job, [request.after] if request.after else request.after_any)
        job.runs.append(Run(job, 0))
        self.queue[number] = job
        self.all.append(job)
        self.world.note(f"job {number} is {request.token[-6:]}, follow-up={request.follow_up}")
        self.schedule(request.delay_seconds)
        return job

    def make_wait(self, job, handles):
        """Slurm leaves out a job that it has forgotten."""
        job.after = [self.queue[each.id] for each in handles if each.id in self.queue]

    def schedule(self, delay=0):
        self.world.after(delay + self.world.random.choice([0, 0, 0.5, 3, 40]), self._schedule)

    def stop(self, job, state, requeue=False, reason="None"):
        """End the job's run, or put it back in the queue."""
        run, world = job.run, self.world
        world.note(f"job {job.id} ends as {state}, requeue={requeue}")
        started = run.state == "RUNNING"
        if run.ended_at is None or requeue:
            run.state, run.ended_at, run.reason = state, world.time, reason
        if requeue:
            job.runs.append(Run(job, run.restarts + 1))
        if started:
            job.ending = run
            self._terminate(run)
        elif job.ending is None:
            self._complete(job)

    def take_node_out(self, run, node, is_fatal):
        """`is_fatal`: the first node has booted again, or it is none that the job can outlive."""
        job = run.job
        if run.state != "RUNNING" or node not in run.nodes:
            return
        if (job.request.spare_nodes or job.request.pack) and not is_fatal and len(run.nodes) > 1:
            run.nodes = tuple(each for each in run.nodes if each != node)
            run.taken_out_at[node] = self.world.time
            for step in (*run.preparations, *run.executions):
                step.give_up_on(node)
        else:
            self.stop(job, "NODE_FAIL", job.requeueable, "NodeDown")

    def signal_successors(self, run):
        for each in (each for each in run.successors if each.machine and not each.cut_off):
            each.machine.terminate(signal.SIGTERM)

    def log(self, run, line):
        path = run.job.request.log
        return self.disk.put(path, (self.disk.get(path)[0] or b"") + f"{line}\n".encode())

    def on_step_change(self, run):
        """A job that is ending is cleared as soon as its last process has gone."""
        if run.job.ending is run and not (run.script.alive or run.is_busy):
            self._kill(run)

    def is_accounted(self, run):
        return run.ended_at is not None and run.ended_at <= self.world.time - self.accounts_lag

    def squeue(self):
        rows = ["JOBID|STATE|"]
        for job in self.queue.values():
            run = job.ending or job.run
            state = "COMPLETING" if job.ending else run.state.split()[0]
            reason = job.hold or ("PartitionTimeLimit" if job.blocked else run.reason)
            end = run.deadline if run.ended_at is None else run.ended_at
            times = f"{self._time(run.preempted_at)}|{self._time(end)}"
            place = f"{','.join(run.nodes)}|{job.name}|{reason}"
            rows.append(f"{job.id}|{state}|{job.run.restarts}|{times}|{place}")
        return "\n".join(rows)

    def sacct(self, jobs):
        rows = ["JobIDRaw|State|"]
        for run in (run for each in jobs for run in each.runs):
            job = run.job
            if not self.is_accounted(run):
                if self.world.chance(0.7):
                    state = "RUNNING" if run.nodes else "PENDING"
                    rows.append(f"{job.id}|{state}|Unknown||x.{job.request.token}")
                continue
            rows.append(f"{job.id}|{run.state}|{self._time(run.ended_at)}||{job.name}")
            rows += [f"{job.id}.0|OUT_OF_MEMORY|0||attempt-{each}" for each in run.out_of_memory]
        return "\n".join(rows)

    def _time(self, moment):
        return "N/A" if moment is None else int(EPOCH.timestamp() + moment)

    def _schedule(self):
        for job in list(self.queue.values()):
            depends = job.after and not any(each.is_over for each in job.after)
            waits = job.hold or job.blocked or job.ending or depends
            if job.run.state == "PENDING" and not waits and job.eligible_at <= self.world.time:
                self._allocate(job.run)

    def _allocate(self, run):
        request = run.job.request
        count = 1 if request.follow_up else request.nodes + request.spare_nodes
        count = request.pack.nodes if request.pack else count
        usable = [node for node in NODES if node not in request.exclude]
        run.nodes, run.state = tuple(sorted(self.world.random.sample(usable, count))), "RUNNING"
        run.network, run.started_at = Network(self.world, run.dead_nodes), self.world.time
        limit = script.FOLLOW_UP_MINUTES * 60 if request.follow_up else request.time_limit.seconds
        limit = request.pack.time_limit.total_seconds() if request.pack else limit
        if limit:
            run.deadline = self.world.time + limit
            self.world.after(limit, self._time_out, run)
        unwritable = self.disk.absent or self.disk.read_only
        if unwritable and f"--output={request.log}" in script.sbatch_options(request):
            run.befall("launch-failed")
            run.script = self.world.spawn("unlaunched", lambda: None)
            run.script.node = run.nodes[0]
            self.stop(run.job, "FAILED", reason="JobLaunchFailure")
            return
        run.announced = self.log(run, f"=== Slurm job {run.job.id}, restart {run.restarts}")
        run.script = self.start(run)
        run.script.node = run.nodes[0]
        run.script.on_exit = lambda: self._script_exited(run)

    def _time_out(self, run):
        if self.down and run.job.request.follow_up:  # the controller enforces the limit
            self.world.after(self.down.until - self.world.time + LIMIT_PERIOD, self._time_out, run)
        elif run.state == "RUNNING":
            run.befall("time-limit")
            self.stop(run.job, "TIMEOUT", reason="TimeLimit")
            run.on_time_out()

    def _script_exited(self, run):
        if run.script.node in run.dead_nodes:
            return
        for each in run.scripts:
            each.end_with_batch_step()
        if run.state == "RUNNING":
            self.stop(run.job, "FAILED" if run.script.code else "COMPLETED")
        else:
            self.on_step_change(run)

    def _terminate(self, run):
        if run.script.node not in run.dead_nodes and run.script.alive and run.state != "FAILED":
            due_to = NOTICES.get(run.state, "")
            if self.log(run, f"*** JOB {run.job.id} ON n CANCELLED AT then{due_to} ***"):
                run.logged_at = self.world.time
            if run.script.machine:
                run.script.machine.terminate(signal.SIGTERM)
            elif not run.job.request.follow_up:
                self.world.kill(run.script)
        for execution in run.executions:
            execution.sigterm()
        self.signal_successors(run)
        self.world.after(KILL_WAIT if run.script.alive or run.is_busy else 0.1, self._kill, run)

    def _kill(self, run):
        if run.script.node not in run.dead_nodes:
            for each in (run.script, *run.children):
                self.world.kill(each)
        for execution in run.executions if run.is_busy else ():
            execution.sigkill()
        for each in (each for each in run.successors if not each.cut_off):
            self.world.kill(each)
        stuck = run.dead_nodes & set(run.nodes) and run.state != "NODE_FAIL"
        self.world.after(self.node_timeout if stuck else 0, self._cleared, run)

    def _cleared(self, run):
        if run.job.ending is run:
            run.job.ending = None
            self._complete(run.job)

    def _complete(self, job):
        if job.is_over:
            self.world.after(self.min_job_age, self._forget, job, job.run)
            self.schedule()
        else:
            job.eligible_at = self.world.time + 11
            self.schedule(11)

    def _forget(self, job, run):
        if job.run is run and self.queue.get(job.id) is job:
            del self.queue[job.id]


class Client(Scheduler):
    """What the engine sees. `watcher` is told of each call that changes the queue."""

    has_site_rules = True

    def __init__(self, slurm, watcher):
        self.slurm, self.world = slurm, slurm.world
        self.on_submit, self.on_order = watcher.on_submit, watcher.on_order

    def confirm(self):
        self._reach()

    def survey(self):
        self._reach()
        slurm = self.slurm
        return Survey(
            "test", slurm.accounting, True, KILL_WAIT, "", signals_every_process=not slurm.cgroups
        )

    def usable_nodes(self, request):
        self._reach()
        return list(NODES)

    def script(self, request):
        return ""

    def submit(self, request):
        try:
            self._reach(may_fail=False)
        except SchedulerError as error:
            raise SubmitError(Rebuff.BUSY, str(error)) from None
        self.on_submit(request)
        if bar := self._bar():
            raise SubmitError(Rebuff.BUSY, bar.reason)
        if self.world.chance(3 * self.slurm.flakiness):
            self._fail_to_submit(request)
        job = self.slurm.accept(request)
        self.world.step()
        return Handle(id=job.id)

    def queue(self, cluster):
        self._reach()
        if process := current():
            slurm = self.slurm
            process.look(self.world.time)
            process.in_queue = {job.run for job in slurm.queue.values() if not job.ending}
            ended = (run for job in slurm.all for run in job.runs if slurm.is_accounted(run))
            process.in_accounts = set(ended) if slurm.accounting else set()
        return self._answer(tables.read_queue(self.slurm.squeue(), cluster))

    def accounts(self, handles, names, age):
        if not self.slurm.accounting:
            return None
        self._reach()
        if self.slurm.accounts_down:
            raise self._failure("sacct failed")
        ids = {handle.id for handle in handles}
        jobs = [j for j in self.slurm.all if (j.id in ids if ids else j.request.token in names)]
        return self._answer(tables.read_accounts(self.slurm.sacct(jobs), None, UID))

    def launch_signs(self, run):
        self._reach()
        return ()

    def batch_host(self, handle):
        self._reach()
        job = self.slurm.queue.get(handle.id)
        return self._answer(job and job.run.script and job.run.script.node)

    def steps(self, handle):
        self._reach()
        job, steps = self.slurm.queue.get(handle.id), []
        if job and (run := job.run).state == "RUNNING":
            steps += [(node, "sentinel") for node in run.nodes if job.request.spare_nodes]
            for each in (run.script, *run.successors):
                if each.node in run.nodes and (each.alive or each.node in run.dead_nodes):
                    steps.append((each.node, each.step))
            for each in (each for each in run.executions if job.request.pack):
                if each.alive or any(shim.alive for shim in each.shims.values()):
                    steps.append((each.nodes[0], each.name))
        rows = (f"StepId={handle.id}.0 NodeList={node} Name={name}" for node, name in steps)
        return self._answer(tables.read_steps("\n".join(rows)))

    def cancel(self, handle):
        self._reach()
        if (job := self.slurm.queue.get(handle.id)) and job.run.ended_at is None:
            self.on_order("cancel", job)
            self.slurm.stop(job, f"CANCELLED by {UID}")
        self._answer(None)

    def hold(self, handle):
        job = self._living(handle, "hold")
        job.hold = job.hold or "JobHeldUser"
        self._answer(None)

    def release(self, handle):
        job = self._living(handle, "release")
        if job.hold == "JobHeldAdmin":
            raise SchedulerError("Access/permission denied")
        job.hold = None
        self.slurm.schedule()
        self._answer(None)

    def requeue(self, handle):
        self._reach()
        job = self.slurm.queue.get(handle.id)
        if job:
            self.on_order("requeue", job)
        if job is None or not job.requeueable or job.run.state == "PENDING":
            raise SchedulerError("Slurm cannot requeue the job")
        self.slurm.stop(job, "REQUEUED", requeue=True)
        self._answer(None)

    def forbid_requeue(self, handle):
        self._living(handle, "forbid requeue").requeueable = False

    def await_any(self, handle, others):
        job = self._living(handle, f"await {[each.id for each in others]} in")
        if job.run.state != "PENDING":
            raise SchedulerError("Job is no longer pending execution")
        self.slurm.make_wait(job, others)
        self.slurm.schedule()
        self._answer(None)

    def leave_note(self, run, name, roles, note):
        self._living(run.handle, f"note {note} on").note = note
        self._answer(None)

    def dry_run(self, request):
        self._reach()
        return DryRun()

    def submit_limit(self, request):
        self._reach()
        return self._answer(self._bar())

    def allow_requeue(self, handle):
        self._reach()
        if not (handle.id in self.slurm.queue and self.slurm.queue[handle.id].requeueable):
            self._living(handle, "allow requeue").requeueable = True

    def amend(self, handle, request):
        job = self._living(handle, "amend")
        job.request = replace(job.request, exclude=request.exclude)

    def pack_room(self, member):
        self._reach()
        jobs = 1 if self.slurm.rule == "one-job" else None
        return Room(per_node=self.slurm.per_node, nodes=len(NODES) - 1, jobs=jobs)

    def member_srun(self, member, pack, allocation):
        self._reach()
        return ["srun"]

    def obstacle(self, request):
        return None

    def shortfall(self, handle):
        self._reach()

    # Only `exec` asks this.
    exec_step = NotImplemented

    def _bar(self):
        slurm, role = self.slurm, getattr(current(), "name", "").partition(".")[0]
        if slurm.rule == "no-sbatch" and role in ("supervisor", "successor", "follow-up", "shim"):
            return SubmitLimit("sbatch cannot be run")
        if slurm.rule == "one-job" and any(j.run.ended_at is None for j in slurm.queue.values()):
            return SubmitLimit("one job at a time", is_count=True)
        return None

    def _failure(self, message):
        if process := current():
            process.in_accounts = set()
        self.slurm.troubles.begin(0)
        return SchedulerError(message)

    def _living(self, handle, verb):
        self._reach()
        job = self.slurm.queue.get(handle.id)
        if job is None or job.run.ended_at is not None:
            raise SchedulerError("Job has already finished")
        self.on_order(verb, job)
        return job

    def _fail_to_submit(self, request):
        fate = self.world.random.choice(["taken", "late", "lost", "busy", "refused"])
        if fate in ("taken", "late"):
            delay = self.world.random.choice([5, 20, 200]) if fate == "late" else 0
            self.world.after(delay, self.slurm.accept, request)
        rebuff = {"busy": Rebuff.BUSY, "refused": Rebuff.REFUSED}.get(fate, Rebuff.UNCLEAR)
        raise SubmitError(rebuff, fate)

    def _reach(self, may_fail=True):
        self.world.step()
        unlucky = may_fail and self.world.chance(self.slurm.flakiness)
        if self.slurm.down or unlucky or getattr(current(), "cut_off", False):
            raise self._failure("the controller does not answer")

    def _answer(self, answer):
        """It may be stale, or lost, by the time that it arrives."""
        self.world.step()
        if self.world.chance(self.slurm.flakiness):
            raise self._failure("the answer was lost")
        return answer
