"""The real API over a scheduler that runs nothing, so that a test says how each job ends."""

import os
from datetime import timedelta

import yaml

import dunscaith
from dunscaith.adapter import Phase
from dunscaith.api import open_root
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.groups.related import hand_over, reconcile_related
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending, Failure
from dunscaith.records import events as e
from dunscaith.records.root import Root
from dunscaith.records.secrets import kept_secrets
from tests.commands import run_command
from tests.scheduling import MemoryScheduler

CAUSES = {"succeeded": None, "cancelled": "cancelled"}


class Bench:
    """Each method takes a job by its id. The host's sleep takes no time, and moves the clock on."""

    def __init__(self, home, monkeypatch):
        self.home, self.scheduler = home, MemoryScheduler()
        # What the last `submit` warned of.
        self.warnings = []
        # Called after each sleep, for a test that changes the cluster while a command waits.
        self.on_sleep = lambda: None
        self.elapsed, self._monkeypatch, now = timedelta(), monkeypatch, Root.now
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "DUNSCAITH_ROOT"):
            monkeypatch.setenv(name, str(home / name))
        monkeypatch.chdir(home)
        monkeypatch.setattr(
            "dunscaith_local.adapter.LocalAdapter.connect", lambda *_: self.scheduler
        )
        # Looking the adapters up reads every installed package, at each submit.
        monkeypatch.setattr("dunscaith.adapter.adapter_names", lambda: ["local", "slurm"])
        monkeypatch.setattr(Root, "now", lambda root: now(root) + self.elapsed)
        monkeypatch.setattr(Host, "monotonic", lambda host: self.elapsed.total_seconds())
        monkeypatch.setattr(Host, "sleep", lambda host, seconds: self._sleep(seconds))

    def _sleep(self, seconds):
        self.advance(seconds=seconds)
        assert self.elapsed < timedelta(days=365), "it waits for ever"
        self.on_sleep()

    def advance(self, **duration):
        """Move the clock on. The times of files stay real."""
        self.elapsed += timedelta(**duration)

    def configure(self, **settings):
        """Write the user's settings file."""
        path = self.home / "XDG_CONFIG_HOME/dunscaith/config.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(settings))

    def install_watcher(self):
        self._monkeypatch.setattr(Root, "has_watcher", lambda root, cluster=None: True)

    def pause(self):
        """Create the root's pause file, and return its path."""
        (path := self.host.root.paths.pause_files[0]).touch()
        return path

    def command(self, *argv):
        return run_command(argv, self.home, dict(os.environ))

    @property
    def host(self):
        (host := open_root(None, "supervisor")).root.open_to_act()
        return host

    def load(self, values="", launch=None, limits=None, resilience=None, rules=(), **top):
        """Load a job, or with `values` a sweep that runs one member at a time."""
        extensions = [{"namespace": "launch", **(launch or {})}]
        if resilience:
            extensions.append({"namespace": "resilience", **resilience})
        if rules:
            top["recovery"] = {"rules": [*rules]}
        if values:
            grid = {"grid": {"x": [*values]}, "maxRunning": 1}
            extensions.append({"namespace": "sweep", **grid, **(limits or {})})
        command = ["fit", "${x}"] if values else ["fit"]
        return dunscaith.load({"command": command, "nodes": 1, "extensions": extensions, **top})

    def submit(self, *args, key=None, after=(), after_any=(), flags=None, **keys):
        """Submit what `load` makes of the arguments. `flags` are further ones for the API."""
        self.warnings = []
        terms = {"key": key, "after": after, "after_any": after_any, "warn": self.warnings.append}
        terms |= flags or {}
        return dunscaith.submit(self.load(*args, **keys), adapter="local", **terms).id

    def record(self, job):
        (record := self.host.root.record(job)).refresh()
        return record

    def state(self, job):
        return self.record(job).state.state

    def request(self, job):
        """Return what the scheduler has for the job's current attempt."""
        return self.scheduler.requests[self.record(job).state.attempt.token]

    def follow_ups(self, job):
        """Return the requests of the follow-up jobs that are pending for a job or a sweep."""
        runs, requests = self.scheduler.runs, self.scheduler.requests
        pending = (requests.get(token) for token in runs if runs[token].phase is Phase.PENDING)
        return [each for each in pending if each and each.follow_up and job in each.token]

    def reconcile_related(self, job):
        """Make a pass from the login node over the job and all that is related to it."""
        return reconcile_related(self.host, self.record(job))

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

    def crash(self, job, output):
        """End the job's attempt with an exit code of 1, after it has printed this."""
        record = self.record(job)
        logs = record.paths.attempt(record.state.attempt.number).logs
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "n1.task-0.log").write_text(output)
        where = {"node": "n1", "rank": 0, "log": "n1.task-0.log", "at": record.now()}
        self.end(job, "failed", failure=Failure(exit_code=1, **where))

    def end(self, job, state="succeeded", **ending):
        self.conclude(job, state, **ending)
        self.leave(job)

    def run(self, sweep, *states):
        """End the members that are queued next, one for each state."""
        for state in states:
            self.end(next(filter(self.is_queued, filter(None, self.members(sweep)))), state)
