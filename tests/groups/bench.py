"""The real API over a scheduler that runs nothing, so that a test says how each job ends."""

import dunscaith
from dunscaith.adapter import Phase, Survey
from dunscaith.api import open_root
from dunscaith.engine.context import Caller
from dunscaith.groups.onward import hand_over
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.records import events as e
from dunscaith.records.secrets import kept_secrets
from tests.scheduling import MemoryScheduler

CAUSES = {"succeeded": None, "cancelled": "cancelled"}


class WillingScheduler(MemoryScheduler):
    def survey(self):
        return Survey("test", accounting=True, memory_enforced=False, kill_wait=30, version="")

    def obstacle(self, request):
        return None


class Bench:
    def __init__(self, home, scheduler):
        self.home, self.scheduler = home, scheduler

    @property
    def host(self):
        (host := open_root(None, "supervisor")).root.open_to_act()
        return host

    def load(self, values="", launch=None, limits=None, **top):
        """With `values`, it is a sweep that runs one member at a time."""
        extensions = [{"namespace": "launch", **(launch or {})}]
        if values:
            grid = {"grid": {"x": [*values]}, "maxRunning": 1}
            extensions.append({"namespace": "sweep", **grid, **(limits or {})})
        command = ["fit", "${x}"] if values else ["fit"]
        return dunscaith.load({"command": command, "nodes": 1, "extensions": extensions, **top})

    def submit(self, *args, key=None, after=(), after_any=(), **keys):
        terms = {"key": key, "after": after, "after_any": after_any, "warn": lambda text: None}
        return dunscaith.submit(self.load(*args, **keys), adapter="local", **terms).id

    def record(self, job):
        (record := self.host.root.record(job)).refresh()
        return record

    def members(self, sweep):
        return [each.id for each in dunscaith.status(sweep).jobs]

    def states(self, sweep):
        return " ".join(each.state for each in dunscaith.status(sweep).jobs)

    def is_queued(self, job):
        state = self.record(job).state
        return not state.finished and state.attempt.handle is not None

    def secrets(self, job):
        return kept_secrets(self.record(job))

    def holders_of(self, text):
        files = (path for path in self.host.root.paths.directory.rglob("*") if path.is_file())
        return [path for path in files if text.encode() in path.read_bytes()]

    def start(self, job):
        record = self.record(job)
        attempt, place = record.state.attempt, {"supervisor_node": "n1", "nodes": ("n1",)}
        terms = {"token": attempt.token, "handle": attempt.handle, "restarts": 0}
        record.commit(e.Claimed(attempt=attempt.number, format=3, **terms, **place))
        self.scheduler.show(record, Phase.RUNNING)

    def conclude(self, job, state="succeeded", **ending):
        """Run the job's queued attempt and record its end. Its supervisor has not yet left."""
        self.start(job)
        record = self.record(job)
        record.commit(
            e.Ended(
                attempt=record.state.attempt.number,
                ending=Ending(cause=CAUSES.get(state, "non-zero-exit"), detail="why", **ending),
                decision=Decision(state=state),
                tasks_dead=True,
                run_alive=True,
            )
        )

    def leave(self, job):
        """Do what a supervisor does last."""
        host, record = self.host, self.record(job)
        caller = Caller(own=record.state.attempt.handle, leaving=True)
        results = hand_over(host, record, caller)
        assert [each.error for each in results if each.error] == []
        self.scheduler.runs.pop(record.state.attempts[-1].token, None)

    def end(self, job, state="succeeded", **ending):
        self.conclude(job, state, **ending)
        self.leave(job)

    def run(self, sweep, *states):
        """End the members that are queued next, one for each state."""
        for state in states:
            self.end(next(filter(self.is_queued, filter(None, self.members(sweep)))), state)
