"""A history's sweep, chain and changes, and what must hold for them.

Like the other guarantees, these read the events as text and fold nothing with the code under test.
"""

import json
from collections import Counter, defaultdict

from dunscaith.actions.change import record_change
from dunscaith.control import dispatch
from dunscaith.records.job import Need, SweepTerms
from dunscaith.records.sweep import Blueprint, member_files
from dunscaith.spec.reading.layers import axis
from dunscaith.submitting.create import open_job
from dunscaith.submitting.enqueue import queue
from dunscaith.submitting.revise import Change, Revision
from tests.simulation.world import require

# Each job is a plain one or a sweep, and comes after the one before it. The members of "each" come
# after those of the sweep before it.
SHAPES = ("sweep", "sweep", "job job", "job job job", "sweep job", "job sweep")
WORDS = (dispatch.cancel, dispatch.hold, dispatch.release, dispatch.resubmit, dispatch.resubmit)


class Experiment:
    def __init__(self, history):
        self.history, self.world, pick = history, history.world, history.world.random.choice
        self.shape, self.any_finish = pick(SHAPES), pick([False, False, True])
        self.size, self.max_running = pick([2, 3, 4]), pick([1, 2])
        self.max_failed, self.packed = pick([None, None, 0]), False
        # By job: what job.json says, and each state in which it has finished, by when that began.
        self.jobs, self.outcomes = {}, defaultdict(list)
        # By sweep and index: its job, how often it has been opened, and how often it may be.
        self.members, self.openings, self.asked = {}, Counter(), defaultdict(set)
        self.cleared, self.given_up = set(), set()
        # Whether its owner may add a member to a sweep, and the sweeps that have gained theirs.
        self.grows, self.grown = False, set()

    @property
    def ledgers(self):
        return self.history.guarantees.ledgers

    def submit(self, host):
        after = ()
        for number, kind in enumerate(self.shape.split()):
            earlier, after = (after[0].job, ()) if kind == "each" else (None, after)
            job = self.history.job(f"{number:026}", kind != "job", key=f"key{number}", after=after)
            record = (
                self._open(host, job) if kind == "job" else self._open_sweep(host, job, earlier)
            )
            (dispatch.start if record.job.is_deferred else queue)(host, record)
            after = [Need(job=job.id, any_finish=self.any_finish)]

    def give_a_word(self, host):
        """To one job, which may be a member."""
        record = host.root.record(self.world.random.choice([*self.jobs] or ["0" * 26]))
        word = self.world.random.choice(WORDS)
        if record.refresh().attempts and not record.state.never_queued:
            if self.grows and record.job.sweep and self.world.chance(0.6):
                dispatch.resubmit(host, record, Change([axis("x=1")]), self.world.chance(0.3))
            elif word is dispatch.resubmit and record.job.sweep:
                word(host, record, only_failed=self.world.chance(0.7))
            else:
                word(host, record)

    def is_left_to_a_person(self, job_id):
        """It comes after one that has escalated."""
        theirs = (each for (s, _), each in self.members.items() if s == self.earlier(job_id))
        if any(self.outcomes[each][-1:] == ["escalated"] for each in theirs):
            return True
        for need in self.jobs[job_id].get("after", ()) if job_id not in self.cleared else ():
            other = need["job"]
            is_over = not self.ledgers[other].open
            escalated = is_over and self.outcomes[other][-1] == "escalated" and not self.any_finish
            return escalated or (not is_over and self.is_left_to_a_person(other))
        return False

    def earlier(self, job_id):
        """Return the sweep whose members this sweep's, or this member, wait for."""
        job = self.jobs[job_id]
        sweep = self.jobs[job["member"]["sweep"]] if "member" in job else job
        return sweep.get("sweep", {}).get("afterEach")

    def counterpart(self, index):
        """The first members follow the earlier sweep's in reverse, and an added one its own."""
        return self.size - 1 - index if index < self.size else index

    def plan_new_members(self, host, sweep, axes, change):
        """Stands for the reading of a template, and adds one member to each sweep."""
        earlier = sweep.earlier
        is_early = earlier and (
            not earlier.record.refresh().attempts or earlier.terms.size == self.size
        )
        if sweep.terms.size > self.size or is_early:
            return [], None, []
        return [sweep.blueprint(0)._replace(counterpart=earlier and self.size)], None, []

    def is_awaited(self, job_id):
        needs = (need["job"] for job in self.jobs.values() for need in job.get("after", ()))
        return "member" in self.jobs[job_id] or job_id in needs

    def on_event(self, job_id, event):
        if event["kind"] == "opened":
            stored = json.loads(self.history.disk.get(self.history.paths.job(job_id).job)[0])
            self.jobs[job_id] = stored.get("job", stored)
        job = self.jobs.get(job_id, {})
        match event["kind"]:
            case "opened" | "reopened":
                self.cleared.discard(job_id)
                self._opened(job_id, job.get("member"))
            case "members-resubmitted":
                for index, attempts in event["turns"]:
                    self.asked[job_id, index] |= {attempts} - {0}
            case "members-added":
                require(job_id not in self.grown, "a point is added twice")
                self.grown.add(job_id)
            case "cleared":
                self._cleared(job_id, job)
            case "intended" if not event["followUp"]:
                self._intended(job_id, job)
            case "claimed" if self.packed and "member" in job:
                self._intended(job_id, job)
            case "intended":
                require("member" not in job, "a member has a follow-up of its own")
            case "ended" if event["decision"]["state"] not in ("pending", "held"):
                self.outcomes[job_id].append(event["decision"]["state"])
                ending = event["ending"]
                is_anonymous = ending["cause"] == "cancelled" and ending["inferred"]
                if "member" in job and (is_anonymous or ending["actor"] == "administrator"):
                    self.given_up.add(job["member"]["sweep"])
            case "cancelled" | "escalated":
                self.outcomes[job_id].append(event["kind"])
                self.given_up.add(job_id)
                if "to come after" in event["reason"]:
                    fates = self.outcomes[job["after"][0]["job"]]
                    is_doomed = {"failed", "cancelled"} & {*fates} and not self.any_finish
                    require(is_doomed, "a dependent is cancelled for nothing")
            case "sweep-ended":
                self.outcomes[job_id].append(event["state"])
                self._sweep_ended(job_id, event["state"])

    def _opened(self, job_id, member):
        if member:
            place = member["sweep"], member["index"]
            self.openings[place] += 1
            if self.earlier(place[0]):
                require(
                    "succeeded" in self._fates_of_counterpart(*place), "a dependent starts early"
                )
            is_new = self.members.setdefault(place, job_id) == job_id
            is_asked = self.openings[place] <= 1 + len(self.asked[place])
            require(is_new and is_asked, "a member runs twice")
            self.outcomes[job_id].append(None)

    def _fates_of_counterpart(self, sweep, index):
        return self.outcomes[self.members.get((self.earlier(sweep), self.counterpart(index)))]

    def _cleared(self, job_id, job):
        self.cleared.add(job_id)
        for need in job.get("after", ()):
            fates = self.outcomes[need["job"]]
            require("succeeded" in fates or (fates and self.any_finish), "a dependent starts early")

    def _intended(self, job_id, job):
        require(job_id in self.cleared or not job.get("after"), "a dependent starts early")
        if member := job.get("member"):
            sweep = member["sweep"]
            was_cleared = sweep in self.cleared or self.outcomes[sweep]
            require(was_cleared or not self.jobs[sweep].get("after"), "a dependent starts early")
            ledgers = (self.ledgers[each] for (s, _), each in self.members.items() if s == sweep)
            queued = sum(
                bool(each.open and (each.claimed_run if self.packed else each.token))
                for each in ledgers
            )
            require(queued <= self.max_running, "more members than maxRunning are in the queue")

    def _sweep_ended(self, sweep, state):
        indices = range(self.size + (sweep in self.grown))
        ids = [self.members.get((sweep, index)) for index in indices]
        turns = (self.openings[sweep, at] - len(self.asked[sweep, at]) for at in indices)
        fates = [self.outcomes[i][-1] if n > 0 else None for i, n in zip(ids, turns, strict=True)]
        ever = {fate for each in ids for fate in self.outcomes[each]}
        may_drop = sweep in self.given_up or (
            self.max_failed == 0 and ever & {"failed", "escalated"}
        )
        if self.earlier(sweep):
            theirs = [self._fates_of_counterpart(sweep, at) for at in indices if not fates[at]]
            may_drop = may_drop or self.earlier(sweep) in self.given_up or self.max_failed == 0
            may_drop = may_drop or all(
                not each or {"failed", "cancelled"} & {*each} for each in theirs
            )
        require(all(fates) or may_drop, "a member is forgotten")
        has_succeeded = set(fates) == {"succeeded"}
        require(has_succeeded == (state == "succeeded"), f"a sweep is {state}, of {fates}")

    def _open(self, host, job, files=None):
        private = self.history.private(job)
        return open_job(host.root, job, private, files=files(private) if files else {})

    def _open_sweep(self, host, job, earlier):
        terms = SweepTerms(
            size=self.size,
            max_running=self.max_running,
            max_failed=self.max_failed,
            packed=self.packed,
            after_each=earlier,
        )
        quiet = job.resilience.model_copy(update={"notify": None})
        sweep = job.model_copy(update={"sweep": terms, "resilience": quiet, "ttl": None})

        def files(private):
            shared = {path.name: private[path] for path in private if "-" not in path.name}
            members = [
                Blueprint({}, job, shared, earlier and self.counterpart(at))
                for at in range(self.size)
            ]
            return member_files(self.history.paths.job(job.id), sweep, shared, members)

        return self._open(host, sweep, files)


def update(host, record, world):
    """As `actions.job.update`, short of the checks that a real cluster answers."""
    job, hold = record.next_job, record.state.hold
    if (
        record.state.finished
        or job.sweep
        or job.service
        or (hold and hold.actor == "administrator")
    ):
        return
    memory = {"memory": (job.memory or 0) + 1} if world.chance(0.5) else {}
    new = job.model_copy(update={"revision": str(record.state.version), **memory})
    private = {"environment.json": {}, "notify.json": {}}
    record_change(host, record, Revision(new, private, "x"), {}, now=world.chance(0.6))
