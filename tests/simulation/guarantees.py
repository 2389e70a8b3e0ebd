"""Holds what really happened against the guarantees, at each step that could break one.

It reads the events as text, and folds nothing with the code under test.
"""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.simulation.terms import NODE_TIMEOUT, RETRIES, STALL_AFTER
from tests.simulation.truth import Truth
from tests.simulation.world import current, require

MOST_TRIES = 8
FINISHED = ("succeeded", "failed", "escalated", "cancelled")
# Seconds past its lease, or past stallAfter, by which a task must be dead.
LEASE_MARGIN, STALL_MARGIN = 2, 45


@dataclass
class Ledger:
    """What is known of one job."""

    key: str | None = None
    is_sweep: bool = False
    open: bool = False
    format: int = 1
    # Why the command must not start again, until its owner reopens the job.
    barred: str | None = None
    # The token of the current attempt's submission, and its run once it has been claimed.
    token: str | None = None
    handles: dict = field(default_factory=dict)
    claimed_run: object = None
    unstarted_claims: dict = field(default_factory=dict)
    # Since the job was last opened: each real start, and what each rule has paid for.
    starts: list = field(default_factory=list)
    spent: Counter = field(default_factory=Counter)
    requeues: int = 0
    # Who was last seen to hold the attempt in Slurm.
    holder: str | None = None
    # The last decision was to hold the next attempt.
    held: bool = False
    # By event: the tries to tell people of it, or None once they have been told.
    untold: dict = field(default_factory=dict)
    uploaded_at: float = -1
    upload_tries: int = 0
    # Its owner has asked for the next attempt, and the starts that were ended so.
    interrupted: bool = False
    excused: list = field(default_factory=list)
    # The changes of its memory that its attempts must have.
    memory: int | None = None
    # In its whole life.
    launched: bool = False
    job_preparations: list = field(default_factory=list)


def _prepared(run, name):
    return {node for step in run.preparations if step.name == name for node in step.done}


def _passes_for_preemption(run):
    """Whether it ended so soon after its preemption that Slurm's whole seconds cannot part them."""
    if run.preempted_at is None or run.ended_at is None:
        return False
    return int(run.ended_at) - int(run.preempted_at) <= 1


class Guarantees:
    def __init__(self, history):
        self.history, self.world, self.slurm = history, history.world, history.slurm
        self.terms, self.ledgers = history.terms, defaultdict(Ledger)
        self.executions, self.intents, self.submits = [], Counter(), Counter()
        self.met = set()
        # By run: who has last decided to restart in it.
        self.leaders = {}

    def on_link(self, path, data):
        if path.parent.name != "events":
            return
        job_id, event = path.parent.parent.name, json.loads(data)
        ledger, kind = self.ledgers[job_id], event["kind"]
        self.world.trace.append((self.world.time, current().name, job_id[-2:], path.stem, data))
        self.met |= {kind, event.get("cause")}
        require(ledger.format <= current().known_format, "an older release acts on a newer job")
        match kind:
            case "opened" | "reopened":
                self._opened(job_id, ledger)
            case "intended":
                self.intents[event["token"]] += 1
                if not event["followUp"]:
                    ledger.token, ledger.claimed_run = event["token"], None
            case "submitted":
                ledger.handles.setdefault(event["token"], event["handle"]["id"])
            case "claimed":
                self._claimed(ledger, event)
            case "noticed" if event["cause"] in ("held", "released"):
                ledger.holder = event.get("actor")
            case "turned-away" if "to be held" in event["reason"]:
                twin = event["handle"]["id"] != ledger.handles.get(event["token"])
                require(twin or ledger.holder != "administrator", "a released job is turned away")
            case "ended":
                ledger.holder, ledger.held = None, event["decision"]["state"] == "held"
                self._ended(job_id, ledger, event, int(path.stem))
            case "cancelled" | "escalated":
                self._finished(ledger, kind, int(path.stem))
                ledger.unstarted_claims.clear()
            case "sweep-ended":
                ledger.open = False
            case "changed":
                self._changed(ledger, event)
            case "notifying" if ledger.untold.get(event["change"]) is not None:
                ledger.untold[event["change"]] += 1
            case "uploading":
                ledger.upload_tries += 1
            case "format-raised":
                ledger.format = event["format"]
                held = (each for each in ledger.starts if each.alive and ledger.open)
                for supervisor in (each.supervisor for each in held):
                    gone = not supervisor.alive or supervisor.cut_off or not ledger.claimed_run
                    require(gone or supervisor.known_format > 1, "a format is raised too soon")
        if self.history.experiment:
            self.history.experiment.on_event(job_id, event)

    def on_start(self, execution):
        """The first process of an attempt has started."""
        ledger = self.ledgers[execution.job_id]
        for other in (each for each in self.executions if each.job_id == execution.job_id):
            require(not other.alive or self._is_out_of_reach(other), "two attempts run at once")
            require(other.attempt != execution.attempt, "an attempt runs twice")
        self.executions.append(execution)
        ledger.starts.append(execution)
        ledger.upload_tries = 0
        paid = [each for each in ledger.starts[:-1] if each.attempt not in ledger.excused]
        causes = [Truth(self.history, [each.run], each).causes() for each in paid]
        require(self._can_pay(causes, Counter()), "the command runs more often than a rule allows")

    def on_preparation(self, step):
        ledger = self.ledgers[step.job_id]
        # Its claim has not been dropped, though it may never get as far as a launch.
        ledger.unstarted_claims = {
            attempt: by for attempt, by in ledger.unstarted_claims.items() if by is not current()
        }
        if step.name == "prepareJob":
            require(not ledger.launched, "prepareJob runs after a task")
            ledger.job_preparations.append(step)
        require(not _prepared(step.run, step.name) & {*step.nodes}, "a node is prepared twice")

    def on_launch(self, execution):
        ledger = self.ledgers[execution.job_id]
        ledger.unstarted_claims.pop(execution.attempt, None)
        ledger.launched = True
        # A real supervisor has prepared the spares too, of which a simulated one is not told.
        if self.terms.prepares and execution.supervisor is execution.run.script:
            nodes = _prepared(execution.run, "prepareNode")
            ready = any(each.done for each in ledger.job_preparations)
            require(ready and nodes >= {*execution.nodes}, "a task starts unprepared")

    def on_silence(self, execution, node):
        """A node has gone. Under a lease, no task on another can outlive that for long."""

        def check():
            lives = any(p.alive for p in execution.programs.values() if p.node != first)
            require(not lives, "a task outlives its lease")

        if self.terms.leased and node == (first := execution.supervisor.node):
            self.world.after(NODE_TIMEOUT + LEASE_MARGIN, check)

    def on_hang(self, execution):
        def check():
            run, span = execution.run, (execution.met_at, self.world.time)
            upsets = (self.history.disk.sick, execution.supervisor.troubles)
            upsets += (*run.network.dropped.values(),)
            stopped = execution.warned or self.ledgers[execution.job_id].interrupted
            excused = run.truths or stopped or any(each.touch(*span) for each in upsets)
            require(execution.exited or excused or run.ended_at is not None, "the nodes idle")

        self.world.after(STALL_AFTER + STALL_MARGIN, check)

    def on_failure(self, execution):
        """Whatever has become of the supervisor, the others do not run on beside a failed task."""

        def check():
            run, span = execution.run, (execution.met_at, self.world.time)
            upsets = (self.history.disk.sick, self.slurm.troubles, *run.network.dropped.values())
            rescuer = execution.shims[execution.culprit].troubles
            excused = run.dead_nodes or any(each.touch(*span) for each in (*upsets, rescuer))
            told = (
                execution.signalled_at is not None or not self.ledgers[execution.job_id].claimed_run
            )
            newer = self.ledgers[execution.job_id].format > 1
            require(not execution.alive or excused or told or newer, "a failure ends nothing")

        self.world.after(NODE_TIMEOUT + STALL_MARGIN, check)

    def on_submit(self, request):
        self.submits[request.token] += 1
        require(self.intents[request.token], "a job is submitted with no intent on record")
        twice = self.submits[request.token] > self.intents[request.token]
        require(not twice, "one intent is submitted twice")

    def on_order(self, verb, job):
        ledger = self.ledgers[job.request.token.partition("-")[0]]
        self.world.note(f"{verb} job {job.id}")
        if verb == "requeue":
            ledger.requeues -= 1
            require(ledger.requeues >= 0, "one requeue is made twice")
        if verb == "cancel" and ledger.open and not current().name.startswith(("cancel", "down")):
            require(job.run is not ledger.claimed_run, "a running attempt is cancelled")

    def on_told(self, job_id, change):
        self.ledgers[job_id].untold[change] = None

    def on_upload(self, job_id):
        self.ledgers[job_id].uploaded_at = self.world.time

    def on_failed_cancel(self, job_id, since):
        """A root that is full or read-only must not keep a running job from being stopped."""
        span, process, run = (since, self.world.time), current(), self.ledgers[job_id].claimed_run
        upsets = (self.history.disk.absent, self.slurm.troubles, process.troubles)
        if run and self.ledgers[job_id].open and not any(each.touch(*span) for each in upsets):
            require(
                run.state != "RUNNING" or process.known_format < self.ledgers[job_id].format,
                "a cancel stops nothing",
            )

    def at_rest(self, markers):
        for job_id, ledger in self.ledgers.items():
            if job_id == self.history.neighbour:
                continue
            for process in ledger.unstarted_claims.values():
                require(process.troubles.spans, "an attempt was claimed and never started")
            require(not ledger.open, "a job never finishes")
            tries = [each for each in ledger.untold.values() if each is not None]
            require(all(each >= MOST_TRIES for each in tries), "somebody is never told")
            if self.terms.uploads and ledger.starts and ledger.upload_tries < MOST_TRIES:
                last = max(each.died_at or 0 for each in ledger.starts[-1].programs.values())
                late = self._is_out_of_reach(ledger.starts[-1], ever=True)
                require(ledger.uploaded_at >= last or late, "the last outputs are never uploaded")
        left = (job for job in self.slurm.all if not job.is_over)
        require(all(map(self._is_out_of_sight, left)), "a job is left in the queue")
        require(not markers, "a marker is left")

    def _opened(self, job_id, ledger):
        stored = json.loads(self.history.disk.get(self.history.paths.job(job_id).job)[0])
        ledger.key = stored.get("job", stored)["key"]
        ledger.open, ledger.barred, ledger.token, ledger.claimed_run = True, None, None, None
        ledger.starts, ledger.spent, ledger.interrupted = [], Counter(), False
        ledger.is_sweep = "sweep" in stored.get("job", stored)
        holders = [each for each in self.ledgers.values() if each.open and each.key == ledger.key]
        require(len(holders) == 1, "two unfinished jobs have one key")

    def _claimed(self, ledger, event):
        require(not ledger.barred, f"an attempt is claimed after {ledger.barred}")
        ledger.token, ledger.handles[event["token"]] = event["token"], event["handle"]["id"]
        ledger.claimed_run = next(r for r in self._runs(ledger) if r.restarts == event["restarts"])
        ledger.unstarted_claims[event["attempt"]] = current()
        leader = self.leaders.get(ledger.claimed_run, ledger.claimed_run.script)
        require(current() is leader, "two supervisors act")
        given = ledger.claimed_run.job.request.memory
        require(given == ledger.memory, "an attempt runs without its new resources")

    def _changed(self, ledger, event):
        ledger.memory = event["job"]["memory"]
        if event["now"] and ledger.open and ledger.claimed_run:
            ledger.interrupted = True

    def _ended(self, job_id, ledger, event, number):
        cause, decision = event["ending"]["cause"] or "success", event["decision"]
        self.met |= {cause, decision["action"]}
        runs = [ledger.claimed_run] if ledger.claimed_run else self._unclaimed_runs(ledger)
        launched = (each for run in runs for each in run.executions)
        execution = next((x for x in reversed([*launched]) if x.attempt == event["attempt"]), None)
        truths = Truth(self.history, runs, execution, current()).causes()
        truths |= set() if ledger.claimed_run else {"no-capacity"}
        stopped = execution is not None and execution.signalled_at is not None
        asked, ledger.interrupted = ledger.interrupted, False
        truths |= {"requeued"} if asked and (truths != {"success"} or stopped) else set()
        require(cause != "success" or cause in truths, "a false success")
        require(cause in truths or truths != {"success"}, "a success is missed")
        require(cause in truths, f"the cause is {cause}, and the truth is {sorted(truths)}")
        if decision["action"] == "restart" and ledger.claimed_run:
            self.leaders[ledger.claimed_run] = current()
            self.met |= {"takeover"} if current() in ledger.claimed_run.successors else set()
        ledger.claimed_run = None
        claimant = ledger.unstarted_claims.get(event["attempt"])
        if claimant and (claimant is current() or runs[0].truths):  # it had a reason
            del ledger.unstarted_claims[event["attempt"]]
        if decision["state"] in FINISHED:
            self._finished(ledger, decision["state"], number if ledger.handles else None)
            return
        # The supervisor can only have missed one that came after it looked.
        cancelled_at = runs[-1].truths.get("administrator", math.inf) if runs else math.inf
        witness = current() is (runs and runs[-1].supervisor) and not _passes_for_preemption(
            runs[-1]
        )
        knowing = cause == "cancelled" or witness
        require(not knowing or cancelled_at >= current().looked_at, "a cancel is undone")
        seen = (run.job for run in (*current().in_queue, *current().in_accounts) if run in runs)
        noted = [job for job in seen if "Owner" in job.note and job.run.ended_at is not None]
        stale = all(job.run.ended_at >= current().looked_at for job in noted)
        require(stale, "a rule undoes its owner's cancel")
        ledger.requeues += decision["action"] == "requeue" and not decision["done"]
        if asked and decision["rule"] is None:
            ledger.excused.append(event["attempt"])
        elif not self._is_paid_for(ledger, runs, event):
            self._spend(ledger, cause, event["ending"]["inferred"])

    def _is_paid_for(self, ledger, runs, event):
        """Slurm has ended the job for a first node whose loss an earlier attempt has ended of."""
        is_retried = self.terms.action_for("node-lost") in RETRIES
        if event["decision"]["spends"] or event["ending"]["cause"] != "node-lost" or not is_retried:
            return False
        is_taken_over = self.leaders.get(runs[-1]) in runs[-1].successors
        require(is_taken_over and runs[-1].ended_at is not None, "a loss is not counted")
        ledger.excused.append(event["attempt"])
        return True

    def _spend(self, ledger, cause, inferred):
        position, rules = self.terms.rule_for(cause), self.terms.rules
        if position is None:
            require(cause == "requeued", "a job goes on with no rule")
            requeues = (i for i, rule in enumerate(rules) if rule["action"] == "requeue")
            stood_for = map(self.terms.rule_for, ("node-lost", "preempted"))
            retries = (i for i in stood_for if i is not None and rules[i]["action"] in RETRIES)
            position = next(requeues, next(retries, None)) if inferred else None
        if position is not None and rules[position]["action"] != "hold":
            ledger.spent[position] += 1
            require(
                ledger.spent[position] <= rules[position].get("budget", 0), "a budget is passed"
            )

    def _can_pay(self, causes, spent):
        """Whether each of these ends of a real start has a rule, with budget left, for the next."""
        if not causes:
            return True
        for cause in causes[0]:
            position, action = self.terms.rule_for(cause), self.terms.action_for(cause)
            if action == "hold" or (cause == "requeued" and action is None):
                return self._can_pay(causes[1:], spent)
            left = action in RETRIES and spent[position] < self.terms.rules[position]["budget"]
            if left and self._can_pay(causes[1:], spent + Counter([position])):
                return True
        return False

    def _finished(self, ledger, state, number):
        ledger.open, ledger.barred = False, f"the job {state}"
        if (
            self.terms.notifies
            and state in ("failed", "escalated")
            and number
            and not ledger.is_sweep
        ):
            ledger.untold[number] = 0

    def _runs(self, ledger):
        handle = ledger.handles.get(ledger.token)
        jobs = (
            job for job in self.slurm.all if (job.request.token, job.id) == (ledger.token, handle)
        )
        return [run for job in jobs for run in job.runs]

    def _unclaimed_runs(self, ledger):
        """Those since the last that launched anything, which may have been meant to restart."""
        runs = self._runs(ledger)
        return runs[max((run.restarts for run in runs if run.executions), default=0) :]

    def _is_out_of_sight(self, job):
        """The manual's limit: a held twin that came late, where no pass has a way to Slurm."""
        ledger = self.ledgers[job.request.token.partition("-")[0]]
        twin = ledger.handles.get(job.request.token) != job.id
        return twin and job.request.held and self.history.neighbour

    def _is_out_of_reach(self, execution, ever=False):
        """The manual's limit: a first node that is cut off stops once it can read the record."""
        now, supervisor = self.world.time, execution.supervisor
        since = 0 if ever else now - 5
        unread = self.history.disk.absent.touch(since, now) or supervisor.troubles.spans[1:]
        return supervisor.cut_off and bool(unread)
