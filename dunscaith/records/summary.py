"""Reads and writes summary.json, a one-line cache that saves `list` from folding the events."""

import json
import os
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from dunscaith.records.format import FORMAT
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState
from dunscaith.spec.words import State

LONGEST_SUMMARY = 1 << 16
_STATES = frozenset(State)

# The states of a job whose record cannot be read.
DAMAGED, NEWER = "damaged", "newer"
UNREADABLE = (DAMAGED, NEWER)


class Summary(NamedTuple):
    version: int
    name: str
    state: str
    cause: str | None
    attempts: int
    created: str
    updated: str
    # The adapter, cluster, id, token and restart count of a queued job's run. If the queue shows
    # that run waiting, a pass would change nothing.
    run: list[str | int] | None
    # The id of the job's sweep, or the job's own id if it is a sweep.
    sweep: str = ""
    first_attempt: int = 1


def summarise(job: ResolvedJob, state: JobState) -> Summary:
    attempt = state.attempt
    run: list[str | int] | None = None
    troubled = state.state is not State.PENDING or attempt.missing_since or attempt.no_capacity
    timed = job.ttl or not job.queue
    if attempt.handle and attempt.token and not (troubled or timed or attempt.handle.cluster):
        run = [job.adapter, job.cluster, attempt.handle.id, attempt.token, attempt.restarts]
    created, updated = (f"{each:%FT%T.%fZ}" for each in (job.created, state.updated_at))
    count = len(state.attempts)
    summary = Summary(
        state.version, job.name, state.state, state.cause, count, created, updated, run
    )
    if job.member or job.sweep:
        sweep = job.member.sweep if job.member else job.id
        return summary._replace(sweep=sweep, first_attempt=state.first_attempt)
    return summary


def encode_summary(summary: Summary, job_format: int) -> bytes:
    """Encode a summary.

    Above format 1 it gains a key, so that an older release reads the record instead.
    """
    mark = {"format": job_format} if job_format > 1 else {}
    left_out = () if summary.sweep else Summary._field_defaults
    content = {key: value for key, value in summary._asdict().items() if key not in left_out}
    return json.dumps(content | mark).encode() + b"\n"


def read_summary(directory: str) -> Summary | None:
    """Read a job's summary, or return None if it is damaged or out of date.

    The path is a string, for speed.
    """
    with suppress(OSError, ValueError, TypeError, RecursionError):
        file = os.open(f"{directory}/summary.json", os.O_RDONLY | os.O_NONBLOCK)
        try:
            content = dict(json.loads(os.read(file, LONGEST_SUMMARY)))
        finally:
            os.close(file)
        known, summary = content.pop("format", 1) <= FORMAT, Summary(**content)
        newest = not os.access(f"{directory}/events/{summary.version + 1:06}.json", os.F_OK)
        if known and newest and _is_valid(summary):
            return summary
    return None


def _is_valid(summary: Summary) -> bool:
    _, name, state, cause, attempts, created, updated, run, sweep, first = summary
    typed = type(name) is type(cause or "") is type(updated) is type(sweep) is str
    typed = typed and type(attempts) is type(first) is int
    dated = datetime.fromisoformat(created).tzinfo is not None
    flat = run is None or (type(run) is list and all(type(each) in (str, int) for each in run))
    return typed and dated and flat and state in _STATES
