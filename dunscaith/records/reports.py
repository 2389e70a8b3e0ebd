"""Reads and writes the reports of an attempt's end, and reads a follow-up job's receipt.

Any other file among the reports is ignored.
"""

import re
from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Ending, Findings, SupervisorReport, TaskReport
from dunscaith.policy.fact import Fact
from dunscaith.policy.hangs import Hang
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause

# In bytes. The supervisor's report contains the report of every task.
LONGEST_REPORT = 64 << 20
TASK_REPORT = re.compile(r"task-(0|[1-9][0-9]*)\.json")

F = TypeVar("F", bound=Fact)


@frozen
class Reports:
    supervisor: SupervisorReport | None = None
    interim: Findings | None = None
    # The reports that the supervisor passed on, and those that are only on disk.
    tasks: tuple[TaskReport, ...] = ()


@frozen
class FollowUpLog:
    # The follow-up job has made its pass. A wrapper's exit code could not show that.
    has_receipt: bool
    # The end of the log, for a message.
    tail: str


def follow_up_receipt(record: Record) -> str:
    """Return the line that a follow-up job of any release prints once its pass has succeeded."""
    return f"job {record.id} is {record.state.state}"


def read_follow_up_log(record: Record, log: Path) -> FollowUpLog:
    """Read the log of a follow-up job that was queued for a finished job."""
    text = record.disk.tail(log, 1 << 16).strip()  # a wrapper may print much after the receipt
    return FollowUpLog(follow_up_receipt(record) in text, text[-300:])


def read_reports(record: Record, attempt: int) -> Reports:
    paths = record.paths.attempt(attempt)
    if not (names := record.listing(paths.ends)):
        return Reports()
    summary = interim = None
    if paths.supervisor_report.name in names:
        summary = _read(record, paths.supervisor_report, SupervisorReport)
    if summary is None and paths.interim_report.name in names:
        interim = _read(record, paths.interim_report, Findings)
    every = range(record.job_at(attempt).task_count)
    tasks = {each.task: each for each in (summary.tasks if summary else ()) if each.task in every}
    listed = (int(match[1]) for match in map(TASK_REPORT.fullmatch, names) if match)
    tasks |= _tasks(record, attempt, [n for n in listed if n in every and n not in tasks])
    return Reports(summary, interim, tuple(tasks[number] for number in sorted(tasks)))


def read_hangs(record: Record, endings: Iterable[tuple[int, Ending]]) -> list[Hang]:
    """Read the hangs among these attempts' endings. An event has a hang only in words."""
    crashes = (each for each in endings if each[1].cause is Cause.NON_ZERO_EXIT)
    reports = (read_reports(record, attempt) for attempt, ending in crashes if not ending.failure)
    findings = filter(None, (each.supervisor or each.interim for each in reports))
    return [each.hang for each in findings if each.hang]


def read_task_reports(
    record: Record, attempt: int, tasks: Collection[int]
) -> dict[int, TaskReport]:
    """Read the report of each of these tasks that has written one."""
    paths = record.paths.attempt(attempt)
    names = set(record.listing(paths.ends))
    return _tasks(record, attempt, [n for n in tasks if paths.task_report(n).name in names])


def write_report(record: Record, attempt: int, report: Findings) -> None:
    paths = record.paths.attempt(attempt)
    path = paths.supervisor_report if isinstance(report, SupervisorReport) else paths.interim_report
    record.make_directory(paths.ends)
    data = report.model_dump_json().encode() + b"\n"
    try:
        record.disk.write(path, data)
    except IsADirectoryError:
        record.disk.remove_tree(path)
        record.disk.write(path, data)


def _tasks(record: Record, attempt: int, tasks: list[int]) -> dict[int, TaskReport]:
    paths = record.paths.attempt(attempt)
    found = ((task, _read(record, paths.task_report(task), TaskReport)) for task in tasks)
    return {task: report for task, report in found if report and report.task == task}


def _read(record: Record, path: Path, kind: type[F]) -> F | None:
    """Read a report, or return None if it is damaged. A missing report never means success."""
    try:
        report = kind.model_validate_json(record.disk.last_bytes(path, LONGEST_REPORT))
    except ValueError:
        return None
    roles = ("", *(part.role for part in record.job.roles))
    return None if isinstance(report, Findings) and report.finisher not in roles else report


def first_filed(record: Record, attempt: int, tasks: Iterable[TaskReport]) -> datetime | None:
    """Return when the earliest of these reports was written, by the file server's clock."""
    files = (record.paths.attempt(attempt).task_report(task.task) for task in tasks)
    return min(filter(None, map(record.written_at, files)), default=None)
