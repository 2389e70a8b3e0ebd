"""Tells the hooks how often the root's jobs have met faults, and how long this job's saves take."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dunscaith.errors import DunscaithError
from dunscaith.policy.training import Counts, seconds_between_faults
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.training import ledger_of
from dunscaith.spec.words import Cause

# So many of the root's newest jobs count.
MOST_JOBS = 30
NAME = "history.json"


def write_history(root: Root, record: Record, earlier: Iterable[Counts]) -> None:
    """Write the file that `hooks.clock` reads."""
    newest = {*sorted(root.job_ids())[-MOST_JOBS:], record.id}
    attempts = [each for job in newest for each in _attempts(root.record(job))]
    saves = (each.longest_save for counts in earlier for each in counts.trainings)
    history = {
        "betweenFaults": seconds_between_faults(attempts),
        "longestSave": max(saves, default=0),
    }
    record.disk.write_cache(ledger_of(record) / NAME, json.dumps(history).encode())


def _attempts(record: Record) -> Iterator[tuple[float, Cause | None]]:
    """Yield how long each of a job's ended attempts ran, and why it ended."""
    with suppress(DunscaithError, OSError):
        for each in record.refresh().attempts:
            if each.claim and each.end:
                yield (each.end.at - each.claim.at).total_seconds(), each.end.ending.cause
