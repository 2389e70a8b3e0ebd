"""Holds what really happened against the guarantees, at each step that could break one.

It reads the events as text, and folds nothing with the code under test.
"""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.simulation import excuses
from tests.simulation.packing import Share
from tests.simulation.slurm import KILL_WAIT
from tests.simulation.terms import NODE_TIMEOUT, RETRIES, STALL_AFTER
from tests.simulation.truth import EXCUSES, Truth
from tests.simulation.world import current, require

MOST_TRIES = 8
FINISHED = ("succeeded", "failed", "escalated", "cancelled")
# Seconds past its lease, or past stallAfter, by which a task must be dead.
LEASE_MARGIN, STALL_MARGIN = 2, 45
# Seconds for which a stop waits for a save, where no end of the allocation is coming.
# The time to save at a stop, without and with a rule for the time limit and its default grace.
LONGEST_SAVE, LONGEST_GRACE = 120 + STALL_MARGIN, 600 + STALL_MARGIN
DELAYS = (
    excuses.root_cannot_be_written,
    excuses.no_udp,
    excuses.loss_left_to_slurm,
    excuses.loss_unwitnessed,
)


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


class Guarantees:
    def __init__(self, history):
        self.history, self.world, self.slurm = history, history.world, history.slurm
        self.terms, self.ledgers = history.terms, defaultdict(Ledger)
        self.executions, self.intents, self.submits = [], Counter(), Counter()
        self.met = set()
        # By member and attempt, what it has of its pack.
        self.shares = {}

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
                self._claimed(job_id, ledger, event)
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
            has_gone = not other.alive or self._is_out_of_reach(other, self.world.time)
            require(has_gone, "two attempts run at once")
            require(other.attempt != execution.attempt, "an attempt runs twice")
        self.executions.append(execution)
        ledger.starts.append(execution)
        ledger.upload_tries = 0
        paid = [each for each in ledger.starts[:-1] if each.attempt not in ledger.excused]
        causes = [Truth(self.history, [each.run], each, None, EXCUSES).causes() for each in paid]
        require(self._can_pay(causes, Counter()), "the command runs more often than a rule allows")

    def on_preparation(self, step):
        ledger = self.ledgers[step.job_id]
        # Its claim has not been dropped, though it may never get as far as a launch.
        ledger.unstarted_claims = {
            attempt: by for attempt, by in ledger.unstarted_claims.items() if by is not current()
        }
        if step.run.ended_at is not None:
            return  # Slurm starts no step in a run that has ended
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
        def has_ended():
            is_saving = execution.signalled_at is not None and execution.run.state == "RUNNING"
            has_grace = self.terms.action_for("time-limit") and not self.terms.warns
            longest = LONGEST_GRACE if has_grace else LONGEST_SAVE
            if is_saving and self.world.time < execution.signalled_at + longest:
                return None
            limit = execution.run.deadline if isinstance(execution.run, Share) else None
            if limit and limit - self.terms.grace < self.world.time < limit + 2 * KILL_WAIT:
                return None  # as Slurm would end a job of its own
            is_replaced = execution is not execution.run.executions[-1]
            if isinstance(execution.run, Share) and not execution.supervisor.alive:
                is_replaced = self.ledgers[execution.job_id].claimed_run is not execution.run
            return execution.exited or is_replaced or execution.run.ended_at is not None

        check = (execution, has_ended, "the nodes idle", (excuses.supervisor_hangs, *DELAYS))
        self.world.after(STALL_AFTER + STALL_MARGIN, self._insist, *check)

    def on_failure(self, execution):
        """Whatever has become of the supervisor, the others do not run on beside a failed task."""

        def has_ended():
            is_told = execution.signalled_at is not None
            return not execution.alive or is_told or not self.ledgers[execution.job_id].claimed_run

        delays = (excuses.nobody_can_step_in, *DELAYS)
        check = (execution, has_ended, "a failure ends nothing", delays)
        self.world.after(NODE_TIMEOUT + STALL_MARGIN, self._insist, *check)

    def _insist(self, execution, has_ended, guarantee, delays):
        """Check until it has ended or no excuse is left. A verdict of None is not yet due."""
        if not (verdict := has_ended()):
            is_excused = verdict is None or any(e.grant(self.history, execution) for e in delays)
            require(is_excused, guarantee)
            self.world.after(STALL_MARGIN, self._insist, execution, has_ended, guarantee, delays)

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
            owners = self.ledgers.values() if job.request.pack else [ledger]
            claimed = [each.claimed_run for each in owners if each.open]
            require(job.run not in claimed, "a running attempt is cancelled")

    def on_told(self, job_id, change):
        self.ledgers[job_id].untold[change] = None

    def on_upload(self, job_id):
        self.ledgers[job_id].uploaded_at = self.world.time

    def on_failed_cancel(self, job_id, since):
        """A root that is full or read-only must not keep a running job from being stopped."""
        ledger = self.ledgers[job_id]
        is_running = ledger.open and ledger.claimed_run and ledger.claimed_run.state == "RUNNING"
        if is_running and current().known_format >= ledger.format:
            is_excused = excuses.cancel_cannot_reach.grant(self.history, since)
            require(is_excused, "a cancel stops nothing")

    def is_recorded(self, job):
        """Return whether this Slurm job is the one that the record has for its token."""
        token = job.request.token
        return self.ledgers[token.partition("-")[0]].handles.get(token) == job.id

    def wants_follow_up(self, job):
        """Return whether a rule or a waiting job depends on someone seeing this Slurm job end."""
        experiment, job_id = self.history.experiment, job.request.token.partition("-")[0]
        is_awaited = job.request.pack or (experiment and experiment.is_awaited(job_id))
        return self.terms.needs_no_cron or bool(is_awaited)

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
                at = ledger.uploaded_at
                is_whole = at >= last or self._is_out_of_reach(ledger.starts[-1], at)
                require(is_whole, "the last outputs are never uploaded")
        require(all(job.is_over for job in self.slurm.all), "a job is left in the queue")
        require(not markers, "a marker is left")

    def _opened(self, job_id, ledger):
        stored = json.loads(self.history.disk.get(self.history.paths.job(job_id).job)[0])
        ledger.key = stored.get("job", stored)["key"]
        ledger.open, ledger.barred, ledger.token, ledger.claimed_run = True, None, None, None
        ledger.starts, ledger.spent, ledger.interrupted = [], Counter(), False
        ledger.is_sweep = "sweep" in stored.get("job", stored)
        holders = [each for each in self.ledgers.values() if each.open and each.key == ledger.key]
        require(len(holders) == 1, "two unfinished jobs have one key")

    def _claimed(self, job_id, ledger, event):
        require(not ledger.barred, f"an attempt is claimed after {ledger.barred}")
        ledger.token, ledger.handles[event["token"]] = event["token"], event["handle"]["id"]
        ledger.claimed_run = next(r for r in self._runs(ledger) if r.restarts == event["restarts"])
        if pack := ledger.claimed_run.job.request.pack:
            ledger.claimed_run = self.shares[job_id, event["attempt"]] = Share(
                ledger.claimed_run, event
            )
            here = [each.claimed_run for each in self.ledgers.values() if each.open]
            here = [
                each for each in here if each == ledger.claimed_run and each.leader is current()
            ]
            require(len(here) <= pack.per_node, "a node of a pack has more members than room")
        ledger.unstarted_claims[event["attempt"]] = current()
        require(current() is ledger.claimed_run.leader, "two supervisors act")
        run = ledger.claimed_run
        if run.restarter and run.executions and run.state == "RUNNING":
            spares = {*event["nodes"]} - {*run.executions[-1].nodes, current().node}
            is_dead = any(run.lost_at.get(node, math.inf) < run.restarted_at for node in spares)
            require(not is_dead, "a restart takes a dead spare")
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
        if waited := not ledger.claimed_run and self._is_packed(job_id):
            runs = [run for job in self.slurm.all if job.request.pack for run in job.runs]
        launched = (each for run in runs for each in run.executions if each.job_id == job_id)
        execution = next((x for x in reversed([*launched]) if x.attempt == event["attempt"]), None)
        asked, ledger.interrupted = ledger.interrupted, False

        def causes(allowed):
            truths = Truth(self.history, runs, execution, current(), allowed).causes()
            truths |= set() if ledger.claimed_run else {"no-capacity"}
            stopped = execution is not None and execution.signalled_at is not None
            return truths | (
                {"requeued"} if asked and (truths != {"success"} or stopped) else set()
            )

        if cause not in (truths := causes(())):
            needed = [*EXCUSES]
            for each in reversed(EXCUSES) if cause in (truths := causes(needed)) else ():
                fewer = [other for other in needed if other is not each]
                needed = fewer if cause in causes(fewer) else needed
            self.history.excused.update(each.name for each in needed)
        require(cause != "success" or cause in truths, "a false success")
        require(cause in truths or truths != {"success"}, "a success is missed")
        require(cause in truths, f"the cause is {cause}, and the truth is {sorted(truths)}")
        if decision["action"] == "restart" and ledger.claimed_run:
            ledger.claimed_run.restarter, ledger.claimed_run.restarted_at = (
                current(),
                self.world.time,
            )
            self.met |= {"takeover"} if current() in ledger.claimed_run.successors else set()
        ledger.claimed_run = None
        claimant = ledger.unstarted_claims.get(event["attempt"])
        is_cut_short = isinstance(runs[0] if runs else None, Share) and runs[0].ended_at is not None
        if claimant and (
            claimant is current() or runs[0].truths or is_cut_short
        ):  # it had a reason
            del ledger.unstarted_claims[event["attempt"]]
        if decision["state"] in FINISHED:
            self._finished(ledger, decision["state"], number if ledger.handles else None)
            return
        self._require_cancels_to_stand([] if waited else runs, cause)
        ledger.requeues += decision["action"] == "requeue" and not decision["done"]
        if asked and decision["rule"] is None:
            ledger.excused.append(event["attempt"])
        elif not self._is_paid_for(ledger, runs, event):
            self._spend(ledger, cause, event["ending"]["inferred"])

    def _require_cancels_to_stand(self, runs, cause):
        """Check a decision to go on against the cancels that its maker could have seen."""
        history, process = self.history, current()
        shown = [run for run in runs if run in process.in_queue or run in process.in_accounts]
        if runs and (at := runs[-1].truths.get("administrator")) is not None:
            run = runs[-1]
            is_known = cause == "cancelled" or process is run.supervisor or shown == runs == [run]
            require(
                not is_known
                or excuses.cancel_after_the_look.grant(history, process, at)
                or excuses.cancel_passes_for_preemption.grant(history, run),
                "a cancel is undone",
            )
        for job in (run.job for run in shown if "Owner" in run.job.note):
            if (at := job.run.ended_at) is not None:
                is_late = excuses.cancel_after_the_look.grant(history, process, at)
                require(is_late, "a rule undoes its owner's cancel")

    def _is_paid_for(self, ledger, runs, event):
        """Slurm has ended the job for a first node whose loss an earlier attempt has ended of."""
        is_retried = self.terms.action_for("node-lost") in RETRIES
        if event["decision"]["spends"] or event["ending"]["cause"] != "node-lost" or not is_retried:
            return False
        is_taken_over = runs[-1].restarter in runs[-1].successors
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

    def _is_packed(self, job_id):
        return self.history.is_packed and "member" in self.history.experiment.jobs[job_id]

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

    def _is_out_of_reach(self, execution, at):
        return excuses.cut_off_cannot_read.grant(self.history, execution, at)
