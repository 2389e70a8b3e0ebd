"""Holds what really happened against the guarantees, at each step that could break one."""

from collections import Counter, defaultdict

from greenlet import getcurrent

from dunscaith.cli.events import sentence
from dunscaith.engine.delivery.notify import owed
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.records import events as e
from dunscaith.records.fold import fold
from dunscaith.records.state import JobState
from tests.simulation.slurm import UID


class Broken(AssertionError):
    pass


def require(condition, guarantee):
    if not condition:
        raise Broken(guarantee)


class Guarantees:
    def __init__(self, world, slurm, job):
        self.world, self.slurm, self.job = world, slurm, job
        self.states = defaultdict(JobState)
        self.tasks = []
        self.claims, self.submits, self.requeues = {}, Counter(), Counter()
        # Starts that no budget pays for: the first, and those that a person asked for.
        self.allowance, self.starts = 0, 0
        # Why the command must not start again, until its owner reopens the job.
        self.barred = None
        self.met = set()

    @property
    def state(self):
        """Of the job that holds the key."""
        return next((s for s in self.states.values() if s.attempts and not s.never_queued), None)

    def on_link(self, path, data):
        if path.parent.name != "events":
            return
        job_id, event = path.parent.parent.name, e.parse_event(data)
        self.world.note(f"{path.stem}: {sentence(event)}")
        before = self.states[job_id]
        state = self.states[job_id] = fold(before, event)
        self.met |= {event.kind, event.cause} if isinstance(event, e.Noticed) else {event.kind}
        for position, count in state.spent.items():
            require(count <= self.job.rules[position].budget, "a budget is passed")
        unfinished = [each for each in self.states.values() if not each.is_closed]
        require(len(unfinished) <= 1, "two unfinished jobs have one key")
        match event:
            case e.Opened() | e.Reopened():
                self.allowance = self.starts + 1 + sum(r.budget or 0 for r in self.job.rules)
                self.allowance += len(self.claims)
                self.barred = None
            case e.Claimed():
                require(not self.barred, f"an attempt is claimed after {self.barred}")
                self.claims[job_id, event.attempt] = getcurrent()
            case e.Cancelled():
                self.barred = "its owner's cancel"
            case e.Ended():
                self._check_ending(job_id, before, event)

    def on_start(self, record, claim, tasks):
        """`tasks` is None if the allocation ended before they could start."""
        self.claims.pop((record.id, claim.attempt), None)
        if tasks is None:
            return
        for other in self.tasks:
            require(not other.alive, "two attempts run at once")
            same = (other.record.id, other.claim.attempt) == (record.id, claim.attempt)
            require(not same, "an attempt runs twice")
        self.tasks.append(tasks)
        self.starts += 1
        require(self.starts <= self.allowance, "the command runs more often than the rules allow")

    def on_submit(self, request):
        self.submits[request.token] += 1
        intent = self.states[request.token.partition("-")[0]].submissions.get(request.token)
        require(intent, "a job is submitted with no intent on record")
        require(self.submits[request.token] <= intent.tries, "one intent is submitted twice")

    def on_order(self, verb, job):
        state = self.states[job.request.token.partition("-")[0]]
        self.world.note(f"{verb} job {job.id}")
        if verb == "requeue":
            self.requeues[job.request.token] += 1
            ends = [a.end for a in state.attempts if a.end and a.token == job.request.token]
            decided = sum(
                end.decision.action == "requeue" and not end.decision.done for end in ends
            )
            widened = sum(end.decision.note.startswith("requeue widened") for end in ends)
            require(
                self.requeues[job.request.token] <= decided + widened, "one requeue is made twice"
            )
        if verb == "cancel" and not state.finished and (claim := state.attempt.claim):
            mine = (claim.handle.id, claim.token) == (job.id, job.request.token)
            require(not mine, "a running attempt is cancelled")

    def at_rest(self, markers):
        for process in self.claims.values():
            require(process.killed, "an attempt was claimed and never started")
        for state in self.states.values():
            require(state.is_closed, "a job never finishes")
            require(not owed(self.job, state), "somebody is never told")
            require(not owes_upload(self.job, state), "an upload is never tried")
        require(all(job.is_over for job in self.slurm.all), "a job is left in the queue")
        require(not markers, "a marker is left")

    def _check_ending(self, job_id, before, event):
        attempt, cause = before.attempt, event.ending.cause
        self.met |= {cause or "success", event.decision.action}
        key = (job_id, attempt.number)
        tasks = next((t for t in self.tasks if (t.record.id, t.claim.attempt) == key), None)
        if tasks and tasks.completed and tasks.reported == self.job.task_count:
            require(cause is None, "a success is missed")
        if cause is None:
            require(tasks and tasks.completed, "a false success")
        else:
            truths = self._truths(attempt) | (tasks.truths if tasks else set())
            if tasks and event.ending.inferred and tasks.reported < self.job.task_count:
                truths.add("node-lost")  # which is also the name for a node that never reported
            require(cause in truths, f"the cause is {cause}, and the truth is {sorted(truths)}")
        if cause == "cancelled" and "administrator" in self._truths(attempt):
            self.barred = "an administrator's cancel"
        if event.decision.state.finished:
            self.barred = f"the job {event.decision.state}"
        elif not event.decision.spends:
            require(cause == "requeued" or event.decision.action == "hold", "a retry is free")
            self.allowance += 1

    def _truths(self, attempt):
        """The causes that befell the attempt's run, and what is left of them without evidence."""
        if attempt.handle is None:
            return {"no-capacity"}
        jobs = [job for job in self.slurm.all if job.request.token == attempt.token]
        runs = [run for job in jobs if job.id == attempt.handle.id for run in job.runs]
        runs = [run for run in runs if run.restarts >= attempt.restarts - 1]
        truths = {truth for run in runs for truth in run.truths}
        for run in runs:
            if run.ended_at is not None:
                truths.add("unknown")
                truths |= set() if attempt.claim else {"launch-failed"}
            if run is not run.job.run:
                truths.add("requeued")
            if run.state == f"CANCELLED by {UID}":
                truths.add("cancelled")
        return truths
