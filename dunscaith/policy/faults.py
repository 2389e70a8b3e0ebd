"""Decides which of the errors that a root's jobs have met are the fault of a node."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import AwareDatetime

from dunscaith.policy.evidence import Blame, Symptom
from dunscaith.policy.fact import Fact

# How long a node is left out by the jobs that have not met its fault themselves.
LIFETIME = timedelta(hours=24)
# An error is no node's fault once one job has met it on this many nodes.
FOLLOWS_JOB = {Blame.NODE: 2, Blame.HARDWARE: 3}
# Nor is one that a program can cause, once the root's jobs have met it on this many.
FOLLOWS_JOBS = 3


class Fault(Fact):
    """An error that points at a node, with what a help desk needs to look into it."""

    node: str
    symptom: Symptom
    at: AwareDatetime
    job: str
    attempt: int
    scheduler_id: str
    log: str

    def is_current(self, now: datetime) -> bool:
        return abs(now - self.at) < LIFETIME

    @property
    def until(self) -> datetime:
        return self.at + LIFETIME


def believed(faults: Sequence[Fault]) -> list[Fault]:
    """Return the faults whose errors have not followed the jobs from node to node."""
    by_job = defaultdict(set)
    for each in faults:
        by_job[each.symptom, each.job].add(each.node)
    local = [
        each
        for each in faults
        if len(by_job[each.symptom, each.job]) < FOLLOWS_JOB.get(each.symptom.kind, 0)
    ]
    by_error = defaultdict(set)
    for each in local:
        by_error[each.symptom].add(each.node)
    return [
        each
        for each in local
        if each.symptom.kind is Blame.HARDWARE or len(by_error[each.symptom]) < FOLLOWS_JOBS
    ]
