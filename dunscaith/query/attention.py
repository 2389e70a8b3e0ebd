"""Decides whether a job or a sweep needs a person, and finds the line that says why."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from dunscaith.engine.describe import JobStatus
from dunscaith.query.failures import error_of, read_failure
from dunscaith.query.logs import Choice, launch_logs, task_logs
from dunscaith.query.sweep import FAILED, Standing
from dunscaith.query.usage import idle_now
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.summary import DAMAGED
from dunscaith.spec.words import Cause, State


class Trouble(NamedTuple):
    line: str
    log: str | None = None


def job_trouble(record: Record, status: JobStatus, is_dealt_with: bool) -> Trouble | None:
    if status.state is State.ESCALATED or (status.state is State.FAILED and not is_dealt_with):
        return _last_error(record) or Trouble(status.reason)
    if status.state is State.HELD:
        is_by_rule = record.state.hold is not None and record.state.hold.rule is not None
        return (_last_error(record) if is_by_rule else None) or Trouble(status.reason)
    if status.state is State.PENDING and status.cause == Cause.NO_CAPACITY:
        return Trouble(status.reason)
    return (
        Trouble(idle, _logs(record, record.state.attempt.number))
        if (idle := idle_now(record))
        else None
    )


def sweep_trouble(
    root: Root, status: JobStatus, members: Sequence[Standing], is_dealt_with: bool
) -> Trouble | None:
    """Show the first failed member's error. `status` groups them all."""
    if status.state in (State.SUCCEEDED, State.CANCELLED):
        return None
    if status.state is State.FAILED and is_dealt_with:
        return None
    for each in members:
        if each.id and each.state in FAILED:
            failure = read_failure(root.record(each.id), each.version, each.number, each.cause)
            return Trouble(f"member {each.number}: {failure.error or each.cause}", failure.log)
    if status.state in (*FAILED, State.HELD):
        return Trouble(status.reason or status.next)
    for each in members:
        if each.state in (State.HELD, DAMAGED):
            return Trouble(f"member {each.number} is {each.state}")
    return Trouble(status.idle) if status.idle else None


def _logs(record: Record, attempt: int) -> str | None:
    """Return an attempt's only log or else their directory, for a trouble that names no rank."""
    logs = task_logs(record, attempt, Choice()) or launch_logs(record, attempt)
    return str(logs[0].path.parent if logs[1:] else logs[0].path) if logs else None


def _last_error(record: Record) -> Trouble | None:
    ends = (each.end for each in reversed(record.state.since_opening) if each.end)
    with suppress(OSError):  # such as a logDir that this user cannot read
        if (end := next(ends, None)) and end.ending.cause:
            error, _, log = error_of(record, end.attempt, end.ending)
            # A program that was killed has left no reason, and the ending has one.
            is_killed = error.startswith("exit code ") or end.ending.host_out_of_memory
            line = end.ending.detail if is_killed else error
            return Trouble(line, log or _logs(record, end.attempt))
    return None
