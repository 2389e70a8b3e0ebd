"""summary.json: a job in one line, so that a list need not fold its events. Only a cache."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState


class Summary(NamedTuple):
    version: int
    name: str
    state: str
    cause: str | None
    attempts: int
    created: str
    updated: str
    # The adapter, cluster, id, token and restart count of an unfinished job's run. If the queue
    # shows that run in this state, a pass would change nothing.
    run: list[str | int] | None


def summarise(job: ResolvedJob, state: JobState) -> Summary:
    attempt = state.attempt
    run: list[str | int] | None = None
    troubled = state.finished or state.hold or attempt.missing_since or attempt.no_capacity
    timed = job.ttl or not job.queue
    if attempt.handle and attempt.token and not (troubled or timed or attempt.handle.cluster):
        run = [job.adapter, job.cluster, attempt.handle.id, attempt.token, attempt.restarts]
    created, updated = (f"{each:%FT%T.%fZ}" for each in (job.created, state.updated_at))
    count = len(state.attempts)
    return Summary(state.version, job.name, state.state, state.cause, count, created, updated, run)


def encode_summary(summary: Summary) -> bytes:
    return json.dumps(summary._asdict()).encode() + b"\n"


def read_summary(directory: str) -> Summary | None:
    """None unless it is whole and no event has come since. Paths are text here, for speed."""
    with (
        suppress(OSError, ValueError, TypeError),
        open(f"{directory}/summary.json", "rb", 0) as file,
    ):
        summary = Summary(**json.loads(file.read()))
        if not os.access(f"{directory}/events/{summary.version + 1:06}.json", os.F_OK):
            return summary
    return None
