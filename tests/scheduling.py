"""A scheduler that shows the runs that a test gives it, and runs nothing."""

from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import Handle, Phase, Run, Scheduler

STATES = {Phase.PENDING: "PENDING", Phase.RUNNING: "RUNNING", Phase.ENDED: "COMPLETED"}


class MemoryScheduler(Scheduler):
    survey = obstacle = exec_step = hold = release = requeue = NotImplemented

    def __init__(self):
        self.runs = {}
        # What it was told to change, as pairs of a verb and a token.
        self.orders = []

    def show(self, record, phase, **more):
        """Put the job's current attempt in the queue."""
        attempt = record.state.attempt
        nodes = attempt.claim.nodes if attempt.claim else ()
        run = Run(attempt.handle, attempt.token, phase, STATES[phase], nodes=nodes)
        self.runs[attempt.token] = replace(run, **more)

    def confirm(self):
        pass

    def queue(self, cluster):
        return list(self.runs.values())

    def accounts(self, handles, names, age):
        return None

    def usable_nodes(self, request):
        return ["n1", "n2", "n3"]

    def longest_time(self, request):
        return timedelta(hours=24)

    def script(self, request):
        return ""

    def submit(self, request):
        handle = Handle(id=str(1000 + len(self.orders)))
        self.orders.append(("submit", request.token))
        self.runs[request.token] = Run(handle, request.token, Phase.PENDING, "PENDING")
        return handle

    def cancel(self, handle):
        for run in [run for run in self.runs.values() if run.handle == handle]:
            self.orders.append(("cancel", run.token))
            self.runs[run.token] = replace(run, phase=Phase.ENDED, state="CANCELLED")

    def await_any(self, handle, others):
        pass

    def forbid_requeue(self, handle):
        pass
