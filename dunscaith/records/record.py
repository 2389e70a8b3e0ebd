"""One job's record: the only place where events are read and written."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, reduce
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from dunscaith.errors import RecordError
from dunscaith.policy.evidence import SupervisorReport, TaskReport
from dunscaith.policy.fact import Fact
from dunscaith.records.disk import Disk, publish
from dunscaith.records.events import Author, Event, parse_event
from dunscaith.records.fold import fold
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths
from dunscaith.records.state import JobState
from dunscaith.records.summary import encode_summary, summarise

T = TypeVar("T")


class OutrunError(Exception):
    """Another process wrote the next event first. Read the record, look and decide again."""


def new_nonce() -> str:
    return os.urandom(8).hex()


def encode(fact: Fact) -> bytes:
    return fact.model_dump_json().encode() + b"\n"


class Record:
    """The events as of the last `refresh`. An append succeeds only against that version."""

    def __init__(
        self, job_id: str, paths: JobPaths, disk: Disk, now: Callable[[], datetime], author: Author
    ) -> None:
        self.id = job_id
        self.paths = paths
        self.disk = disk
        self.now = now
        self.author = author
        self.events: list[Event] = []
        self.state = JobState()

    @cached_property
    def job(self) -> ResolvedJob:
        return self._require(self.paths.job, ResolvedJob.model_validate_json)

    def create(self, job: ResolvedJob, private: Mapping[Path, Mapping[str, str]]) -> None:
        """Write all that the job needs, short of the event that opens it."""
        self.disk.make_directory(self.paths.private, 0o700)
        self.disk.make_directory(self.paths.events)
        for path, values in private.items():
            self.write_private(path, values)
        self.disk.write(self.paths.job, job.model_dump_json(indent=1).encode())

    def write_private(self, path: Path, values: Mapping[str, object]) -> None:
        # Unlike pydantic, json carries bytes that are not UTF-8 through unchanged.
        self.disk.write(path, json.dumps(values).encode(), 0o600)

    def read_private(self, path: Path) -> dict[str, str]:
        return self._require(path, lambda data: dict(json.loads(data)))

    def refresh(self) -> JobState:
        listed = self.disk.names(self.paths.events)
        while self._read_next():
            pass
        numbers = [int(name[:-5]) for name in listed if name[:-5].isdecimal()]
        if max(numbers, default=0) > self.state.version:
            raise RecordError(f"{self.paths.event(self.state.version + 1)} is missing")
        return self.state

    def append(self, event: Event) -> bool:
        """Write the next event. False means that another came first: look and decide again."""
        stamp = {"at": self.now(), "by": self.author, "nonce": new_nonce()}
        event = event.model_copy(update=stamp)
        state = fold(self.state, event)
        if not publish(self.disk, self.paths.event(state.version), encode(event)):
            self.refresh()
            return False
        self.events.append(event)
        self.state = state
        if state.attempts:
            with suppress(OSError, RecordError):
                self.disk.jot(self.paths.summary, encode_summary(summarise(self.job, state)))
        return True

    def commit(self, event: Event) -> None:
        """Append a decision, which is void if anything else has been recorded meanwhile."""
        if not self.append(event):
            raise OutrunError

    def suppose(self, event: Event) -> None:
        """Fold an event without writing it. The record can then only be described."""
        self.state = fold(self.state, event.model_copy(update={"at": self.now()}))

    def insist(self, event: Event) -> None:
        """Append a fact that holds whatever else has been recorded meanwhile."""
        while not self.append(event):
            pass

    def state_at(self, version: int) -> JobState:
        return reduce(fold, self.events[:version], JobState())

    def opens(self, number: int) -> bool:
        return self.events[number - 1].kind in ("opened", "reopened")

    @property
    def is_pruned(self) -> bool:
        return any(event.kind == "pruned" for event in self.events)

    def has_news(self) -> bool:
        return self.disk.modified(self.paths.event(self.state.version + 1)) is not None

    def reports(self, attempt: int) -> tuple[SupervisorReport | None, tuple[TaskReport, ...]]:
        """The supervisor's end report, and those of the tasks, whether it has heard them or not."""
        paths = self.paths.attempt(attempt)
        names = self.disk.names(paths.ends)
        summary = None
        if paths.supervisor_report.name in names:
            summary = self._require(paths.supervisor_report, SupervisorReport.model_validate_json)
        tasks = {task.task: task for task in (summary.tasks if summary else ())}
        for name in names:
            if name.startswith("task-") and int(name[5:-5]) not in tasks:
                task = self._require(paths.ends / name, TaskReport.model_validate_json)
                tasks[task.task] = task
        return summary, tuple(tasks[number] for number in sorted(tasks))

    def write_report(self, attempt: int, report: SupervisorReport) -> None:
        self.disk.write(self.paths.attempt(attempt).supervisor_report, encode(report))

    def _read_next(self) -> bool:
        path = self.paths.event(self.state.version + 1)
        event = self._load(path, parse_event)
        if event is None:
            return False
        try:
            self.state = fold(self.state, event)
        except (LookupError, ValueError):
            raise RecordError(f"{path} does not follow from the events before it") from None
        self.events.append(event)
        return True

    def _require(self, path: Path, parse: Callable[[bytes], T]) -> T:
        value = self._load(path, parse)
        if value is None:
            raise RecordError(f"{path} is missing")
        return value

    def _load(self, path: Path, parse: Callable[[bytes], T]) -> T | None:
        data = self.disk.read(path)
        try:
            return None if data is None else parse(data)
        except ValidationError as error:
            raise RecordError(f"{path} is damaged: {error.errors()[0]['msg']}") from None
        except (ValueError, TypeError) as error:
            raise RecordError(f"{path} is damaged: {error}") from None
