"""A scheduler in memory that runs no process. A job starts or ends only when the test says so."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from dunscaith.adapter import Handle, Phase, Run, Scheduler, Survey
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.spec.words import Cause

STATES = {Phase.PENDING: "PENDING", Phase.RUNNING: "RUNNING", Phase.ENDED: "COMPLETED"}
NODES = ("n1", "n2", "n3")


class MemoryScheduler(Scheduler):
    def __init__(self, keeps_accounts=False):
        self.keeps_accounts = keeps_accounts
        self.site = Survey("test", accounting=True, memory_enforced=False, kill_wait=30, version="")
        # By token, each job's latest run, and its request with any later changes.
        self.runs, self.requests = {}, {}
        # What it was told to change, as pairs of a verb and a token.
        self.orders = []
        self._requeued_runs = []

    # What a test does to the cluster

    def show(self, record, phase, **more):
        """Put the job's current attempt in the queue."""
        attempt = record.state.attempt
        nodes = attempt.claim.nodes if attempt.claim else ()
        run = Run(attempt.handle, attempt.token, phase, STATES[phase], nodes=nodes)
        self.runs[attempt.token] = replace(run, **more)

    def schedule(self):
        """Start every pending job that is not held and whose dependency is met."""
        alive = {run.handle for run in self.runs.values() if run.phase is not Phase.ENDED}
        for token, request in self.requests.items():
            run = self.runs.get(token)
            waits = request.after in alive or (request.after_any and alive >= {*request.after_any})
            if run and run.phase is Phase.PENDING and not (run.holder or waits):
                self.edit(token, phase=Phase.RUNNING, state="RUNNING", nodes=NODES[: request.nodes])

    def edit(self, token, **fields):
        self.runs[token] = replace(self.runs[token], **fields)

    def answer(self, **answers):
        """Make each named method return its value, or raise it. `restore` undoes that."""
        for name, value in answers.items():
            assert hasattr(Scheduler, name), name
            setattr(self, name, _always(value))

    def restore(self):
        for name in [name for name in vars(self) if hasattr(Scheduler, name)]:
            if callable(getattr(self, name)):
                delattr(self, name)

    # The Scheduler interface

    def survey(self):
        return self.site

    def confirm(self):
        pass

    def obstacle(self, request):
        return None

    def usable_nodes(self, request):
        return list(NODES)

    def longest_time(self, request):
        return timedelta(hours=24)

    def script(self, request):
        return ""

    def submit(self, request):
        handle, token = Handle(id=str(1000 + len(self.orders))), request.token
        holder = Actor.USER if request.held else None
        self.orders.append(("submit", token))
        self.runs[token] = Run(handle, token, Phase.PENDING, "PENDING", holder=holder)
        self.requests[token] = request
        return handle

    def queue(self, cluster):
        return list(self.runs.values())

    def accounts(self, handles, names, age):
        if not self.keeps_accounts:
            return None
        runs = (*self._requeued_runs, *self.runs.values())
        return [run for run in runs if (run.handle in handles if handles else run.token in names)]

    def cancel(self, handle):
        if (run := self._order("cancel", handle)) and run.phase is not Phase.ENDED:
            self.runs[run.token] = _ended(run, Cause.CANCELLED, Actor.USER)

    def hold(self, handle):
        self.edit(self._unfinished("hold", handle).token, holder=Actor.USER)

    def release(self, handle):
        self.edit(self._unfinished("release", handle).token, holder=None)

    def requeue(self, handle):
        run = self._unfinished("requeue", handle)
        if run.token in self.requests and not self.requests[run.token].requeueable:
            raise SchedulerError(f"job {handle.id} cannot be requeued")
        self._requeued_runs.append(_ended(run, Cause.REQUEUED))
        self.edit(
            run.token, phase=Phase.PENDING, state="PENDING", restarts=run.restarts + 1, nodes=()
        )

    def forbid_requeue(self, handle):
        self._edit_request(handle, requeueable=False)

    def allow_requeue(self, handle):
        self._unfinished("allow-requeue", handle)
        self._edit_request(handle, requeueable=True)

    def amend(self, handle, request):
        self._unfinished("amend", handle)
        self._edit_request(handle, exclude=request.exclude)

    def await_any(self, handle, others):
        if self._unfinished("await", handle).phase is not Phase.PENDING:
            raise SchedulerError(f"job {handle.id} has started")
        self._edit_request(handle, after_any=tuple(others))

    def exec_step(self, step):
        raise SchedulerError("this scheduler runs no process")

    def _find(self, handle):
        return next((run for run in self.runs.values() if run.handle == handle), None)

    def _order(self, verb, handle):
        if run := self._find(handle):
            self.orders.append((verb, run.token))
        return run

    def _unfinished(self, verb, handle):
        run = self._order(verb, handle)
        if run is None or run.phase is Phase.ENDED:
            raise SchedulerError(f"job {handle.id} has ended")
        return run

    def _edit_request(self, handle, **fields):
        if (run := self._find(handle)) and run.token in self.requests:
            self.requests[run.token] = replace(self.requests[run.token], **fields)


def _ended(run, cause, actor=None):
    sign, state = Sign(cause=cause, detail=str(cause), actor=actor), cause.upper()
    return replace(run, phase=Phase.ENDED, state=state, signs=(sign,), end=datetime.now(UTC))


def _always(value):
    def method(*arguments):
        if isinstance(value, BaseException):
            raise value
        return value

    return method
