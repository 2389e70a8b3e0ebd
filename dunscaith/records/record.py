"""One job's record: the only place where events are read and written.

It takes no lock and never appends to a file from two hosts, as shared file systems require.
"""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, reduce
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from dunscaith.errors import NewerFormatError, RecordError
from dunscaith.records.disk import Disk, publish
from dunscaith.records.events import Author, Event
from dunscaith.records.fold import fold
from dunscaith.records.format import FORMAT, decode_event, decode_job, encode, encode_job, format_of
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths, revised
from dunscaith.records.state import JobState
from dunscaith.records.summary import encode_summary, summarise

T = TypeVar("T")
EVENT_NAME = re.compile(r"([0-9]{6,9})\.json")


class OutrunError(Exception):
    """Another process wrote the next event first. Read the record, look and decide again."""


def new_nonce() -> str:
    return os.urandom(8).hex()


class Record:
    """One job's events as of the last `refresh`.

    An append succeeds only if no other event has been written since. An unreachable root raises
    OSError, and only a damaged or missing file raises RecordError.
    """

    def __init__(
        self,
        job_id: str,
        paths: JobPaths,
        disk: Disk,
        now: Callable[[], datetime],
        author: Author,
        known_format: int = FORMAT,
    ) -> None:
        self.id = job_id
        self.paths = paths
        self.disk = disk
        self.now = now
        self.author = author
        self.known_format = known_format
        self.events: list[Event] = []
        self.state = JobState()

    @property
    def job(self) -> ResolvedJob:
        """The job as the current attempt runs it."""
        return self.job_at(len(self.state.attempts))

    def job_at(self, attempt: int) -> ResolvedJob:
        """Return the job as an attempt ran it. Attempt 0 gives the job as it was submitted."""
        if not attempt:
            return self._stored[0]
        ran = self.state.attempts[attempt - 1]
        job = ran.job or self._stored[0]
        # A script may leave the number of its nodes to the scheduler.
        if job.is_batch and ran.claim and len(ran.claim.nodes) != job.nodes:
            return job.model_copy(update={"nodes": len(ran.claim.nodes)})
        return job

    @property
    def next_job(self) -> ResolvedJob:
        """The job as it was last updated."""
        return self.state.revised or self._stored[0]

    @property
    def is_waiting(self) -> bool:
        """Whether the job waits outside the queue, for other jobs or for a slot in its sweep.

        A member has a slot when it is first opened, so it waits only after a resubmit.
        """
        job, state = self.job, self.state
        must_be_cleared = bool(job.after or (job.member and state.first_attempt > 1))
        return must_be_cleared and not state.finished and state.cleared != state.first_attempt

    @property
    def snapshot(self) -> Path:
        return self.paths.snapshot

    def sibling(self, job_id: str) -> "Record":
        """Return the record of another job of the same root, not yet read."""
        paths = self.paths.root.job(job_id)
        return Record(job_id, paths, self.disk, self.now, self.author, self.known_format)

    @property
    def format(self) -> int:
        return max(self._stored[1], self.state.format)

    @cached_property
    def _stored(self) -> tuple[ResolvedJob, int]:
        return self._require(self.paths.job, lambda data: decode_job(data, self.known_format))

    def create(self, job: ResolvedJob, private: Mapping[Path, Mapping[str, str]]) -> None:
        """Write all of a job's files, except the event that opens the job."""
        self.disk.make_directory(self.paths.private, 0o700)
        self.disk.make_directory(self.paths.events)
        for path, values in private.items():
            self.write_private(path, values)
        self.disk.write(self.paths.job, encode_job(job))

    def write_private(self, path: Path, values: Mapping[str, object]) -> None:
        # Unlike pydantic, json carries bytes that are not UTF-8 through unchanged.
        self.disk.write(path, json.dumps(values).encode(), 0o600)

    def read_private(self, path: Path) -> dict[str, str]:
        return self._require(path, lambda data: dict(json.loads(data)))

    def read_revised(self, path: Path, job: ResolvedJob) -> dict[str, str]:
        """Read a private file as this revision of the job has it."""
        return self.read_private(revised(path, job.revision))

    def read_lines(self, path: Path) -> list[bytes]:
        return self._require(path, bytes.splitlines)

    def refresh(self) -> JobState:
        """Read the events that are new, and return the state."""
        listed = self.listing(self.paths.events)
        while self._read_next():
            pass
        numbers = [int(match[1]) for match in map(EVENT_NAME.fullmatch, listed) if match]
        if max(numbers, default=0) > self.state.version:
            raise self._missing(self.paths.event(self.state.version + 1))
        return self.state

    def append(self, event: Event) -> bool:
        """Write the next event. Return False, after a refresh, if another process came first."""
        self.check_format(format_of(event))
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
                summary = encode_summary(summarise(self.job, state), self.format)
                self.disk.write_cache(self.paths.summary, summary)
        return True

    def commit(self, event: Event) -> None:
        """Append a decision, or raise OutrunError if anything else has been recorded meanwhile."""
        if not self.append(event):
            raise OutrunError

    def suppose(self, event: Event) -> None:
        """Fold an event in memory only. The record must not be written to afterwards."""
        self.state = fold(self.state, event.model_copy(update={"at": self.now()}))

    def insist(self, event: Event) -> None:
        """Append a fact that holds whatever else has been recorded, retrying until written."""
        while not self.append(event):
            pass

    def state_at(self, version: int) -> JobState:
        return reduce(fold, self.events[:version], JobState())

    def readable_since(self, event: Event) -> datetime:
        """Return a time by which others could read an event. Its writer may have stalled."""
        numbers = (at for at, each in enumerate(self.events, 1) if each.nonce == event.nonce)
        if (number := next(numbers, None)) is None:
            return event.at
        if (linked := self.disk.linked(self.paths.event(number))) is None:
            raise self._unreachable()
        # A copy of the root has later times, but the next event's writer had read this one.
        return max(event.at, min([linked, *(each.at for each in self.events[number:][:1])]))

    def opens(self, number: int) -> bool:
        """Tell whether the event with this number opened or reopened the job."""
        return self.events[number - 1].kind in ("opened", "reopened")

    @property
    def is_pruned(self) -> bool:
        return any(event.kind == "pruned" for event in self.events)

    def has_news(self) -> bool:
        """Tell whether an event has been written since the last refresh."""
        return self.disk.modified(self.paths.event(self.state.version + 1)) is not None

    def listing(self, directory: Path) -> list[str]:
        """List a directory of the record, and raise OSError if the root is unreachable.

        A missing file counts as evidence, so an outage must not look like an empty directory.
        """
        if (names := self.disk.entries(directory)) is not None:
            return names
        parent, root = directory.parent, self.paths.root
        if parent == root.directory:
            siblings = self.disk.names(parent)
            if not {root.format.name, root.jobs.name}.intersection(siblings):
                raise self._unreachable()
        else:
            siblings = self.listing(parent)
        if directory == self.paths.directory and self.events and directory.name not in siblings:
            made = self.disk.modified(root.format)
            if made is None or made > self.events[0].at:  # cron has made a new root in its place
                raise self._unreachable()
        # It may have been made just now.
        names = self.disk.entries(directory) if directory.name in siblings else []
        if names is None:
            raise self._unreachable()
        return names

    def written_at(self, path: Path) -> datetime | None:
        """Return when a file that has been read was written. An outage raises, as in `listing`."""
        if (at := self.disk.modified(path)) is None and path.name in self.listing(path.parent):
            raise self._unreachable()
        return at

    def make_directory(self, directory: Path) -> None:
        """Make a directory of the record, but never on the mount point of an unmounted root."""
        if self.disk.modified(self.paths.job) is None:
            raise self._unreachable()
        self.disk.make_directory(directory)

    def is_writable(self) -> bool:
        try:
            self.disk.discard(self.disk.draft(self.paths.event(0), b"probe"))
        except OSError:
            return False
        return True

    def check_format(self, needed: int = 1) -> None:
        """Raise if the job is a newer release's, or has a lower format than is needed."""
        try:
            allowed = self.format
        except NewerFormatError:
            raise
        except RecordError:  # a job whose job.json is missing or damaged can still be closed
            allowed = self.state.format
        if needed > allowed:
            raise ValueError(f"job {self.id} must be raised to format {needed} first")

    def _read_next(self) -> bool:
        path = self.paths.event(self.state.version + 1)
        event = self._load(path, lambda data: decode_event(data, self.known_format))
        if event is None:
            return False
        try:
            self.state = fold(self.state, event)
        except (LookupError, ValueError, ArithmeticError):
            raise RecordError(f"{path} does not follow from the events before it") from None
        self.events.append(event)
        return True

    def _require(self, path: Path, parse: Callable[[bytes], T]) -> T:
        value = self._load(path, parse)
        if value is None:
            raise self._missing(path)
        return value

    def _load(self, path: Path, parse: Callable[[bytes], T]) -> T | None:
        data = self.disk.read(path)
        try:
            return None if data is None else parse(data)
        except NewerFormatError as error:
            error.args = (f"job {self.id} needs a newer dunscaith, and is left alone: {error}",)
            raise
        except ValidationError as error:
            raise RecordError(f"{path} is damaged: {error.errors()[0]['msg']}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise RecordError(f"{path} is damaged: {error}") from None

    def _missing(self, path: Path) -> Exception:
        """Return the error for a file that was not found: missing, or its root unreachable."""
        if path.name in self.listing(path.parent):
            return self._unreachable()
        return RecordError(f"{path} is missing")

    def _unreachable(self) -> OSError:
        where = str(self.paths.root.directory)
        return FileNotFoundError(errno.ENOENT, "the record root is out of reach", where)
