"""A record root: its format, its owner, its clock and its list of jobs."""

import os
import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from dunscaith.errors import DunscaithError, RecordError
from dunscaith.records.disk import Disk, publish
from dunscaith.records.events import Author
from dunscaith.records.format import FORMAT
from dunscaith.records.paths import JobPaths, RootPaths
from dunscaith.records.record import Record
from dunscaith.spec.words import State

# The format of the root as a whole. It never rises, since that would lock older releases out.
ROOT_FORMAT = 1
JOB_ID = re.compile(r"[0-9A-HJKMNP-TV-Z]{26}")
TOKEN = re.compile(JOB_ID.pattern + "-[0-9]+")
WATCHER_LAPSE = timedelta(minutes=30)


class Root:
    """A record root, read-only until `open_to_act`. `role` names this process in its events."""

    def __init__(self, directory: Path, role: str, disk: Disk | None = None) -> None:
        self.paths = RootPaths(directory)
        self.disk = disk or Disk()
        self.author = Author(role=role, host=os.uname().nodename, pid=os.getpid())
        self.known_format = FORMAT
        self._acting = False
        found = self.disk.read(self.paths.format)
        # A site's purge of old files can delete the format file of a root that is still in use.
        self._has_format = found is not None
        self.exists = self._has_format or self.disk.modified(self.paths.jobs) is not None
        if found is not None and found.strip() != b"%d" % ROOT_FORMAT:
            version = found[:20].decode(errors="replace").strip()
            raise RecordError(
                f"the record root {directory} has format {version} and this dunscaith knows "
                f"format {ROOT_FORMAT}; upgrade dunscaith"
            )

    @cached_property
    def owner(self) -> int:
        owners = map(self.disk.owner, (self.paths.format, self.paths.jobs))
        return next((each for each in owners if each is not None), os.geteuid())

    @property
    def is_mine(self) -> bool:
        return self.owner == os.geteuid()

    def open_to_act(self) -> "Root":
        """Open the root for writing, and create it if it is new. Only its owner may."""
        directory = self.paths.directory
        if not self.is_mine:
            raise DunscaithError(
                f"the record root {directory} belongs to uid {self.owner}, who alone can act on it"
            )
        if not self._has_format:
            try:
                self.disk.make_directory(self.paths.jobs)
                self.disk.make_directory(self.paths.active)
                publish(self.disk, self.paths.format, b"%d\n" % ROOT_FORMAT)
            except OSError:
                if not self.exists:
                    raise
            self.exists = self._has_format = True
        self._acting = True
        return self

    def now(self) -> datetime:
        """Return the file server's time, or this host's if the root is open only for reading."""
        return self.disk.now(self.paths.clock) if self._acting else datetime.now(UTC)

    def record(self, job_id: str) -> Record:
        """Return a job's record, not yet read."""
        return self.record_at(job_id, self.paths.job(job_id))

    def record_at(self, job_id: str, paths: JobPaths) -> Record:
        return Record(job_id, paths, self.disk, self.now, self.author, self.known_format)

    def ids_in(self, directory: Path) -> list[str]:
        """List the job ids in a directory, oldest first."""
        return sorted(filter(JOB_ID.fullmatch, self.disk.names(directory)))

    def job_ids(self) -> list[str]:
        """List the ids of all jobs, newest first."""
        return self.ids_in(self.paths.jobs)[::-1]

    def markers(self) -> dict[str, list[int]]:
        """Map each job that may need a pass to the numbers of the events that open it."""
        markers = defaultdict(list)
        for name in sorted(self.disk.names(self.paths.active)):
            job_id, _, number = name.partition(".")
            if JOB_ID.fullmatch(job_id) and number.isdecimal():
                markers[job_id].append(int(number))
        return dict(markers)

    def escalated(self) -> list[str]:
        """List the escalated jobs that have no marker, from an index and not from the records."""
        return self.ids_in(self.paths.escalated)

    def failed(self) -> list[str]:
        """List the failed jobs that nobody has dealt with, from an index as `escalated` does."""
        return self.ids_in(self.paths.failed)

    def dismiss(self, job_id: str) -> None:
        """Note that a job's failure has been dealt with."""
        self.disk.discard(self.paths.failed / job_id)

    def dependents(self, job_id: str) -> list[str]:
        return self.ids_in(self.paths.job(job_id).dependents)

    def stalled(self) -> list[str]:
        return self.ids_in(self.paths.stalled)

    def set_stalled(self, job_id: str, is_stalled: bool) -> None:
        if is_stalled:
            self.make_directory(self.paths.stalled)
            self.disk.touch(self.paths.stalled / job_id)
        else:
            self.disk.discard(self.paths.stalled / job_id)

    def make_directory(self, directory: Path) -> None:
        """Make a directory of the root, but never on the mount point of an unmounted root."""
        if self.disk.modified(self.paths.format) or self.disk.modified(self.paths.jobs):
            self.disk.make_directory(directory)

    def mark(self, job_id: str, event: int) -> None:
        """Mark a job as active, for the opening event with this number."""
        self.make_directory(self.paths.active)  # a purge may take empty directories too
        self.disk.write(self.paths.marker(job_id, event), b"")

    def unmark(self, record: Record) -> None:
        """Remove the markers of a finished job, except a marker for an event still to come."""
        if any(each.may_arrive for each in record.state.submissions.values()):
            self.disk.touch(self.paths.unclear)
        if record.state.outcome is State.ESCALATED:
            self.disk.make_directory(self.paths.escalated)
            self.disk.touch(self.paths.escalated / record.id)
        elif any(change.state is State.ESCALATED for change in record.state.changes):
            self.disk.remove(self.paths.escalated / record.id)
        openings = [number for number in range(1, record.state.version + 1) if record.opens(number)]
        markers = [self.paths.marker(record.id, number) for number in openings]
        if record.state.outcome is not State.FAILED:
            if len(openings) > 1:
                self.dismiss(record.id)
        # Only the pass that ends it lists it, since a later one would undo a dismissal.
        elif not (record.job.member or record.job.service) and self.disk.modified(markers[-1]):
            self.disk.make_directory(self.paths.failed)
            self.disk.touch(self.paths.failed / record.id)
        for marker in markers:
            self.disk.remove(marker)

    def pause_file(self) -> Path | None:
        return next((path for path in self.paths.pause_files if self.disk.modified(path)), None)

    def last_cron_pass(self, cluster: str | None = None) -> datetime | None:
        """Return when cron last reconciled this cluster's jobs, or by default any cluster's."""
        every = [self.paths.watchers / name for name in self.disk.names(self.paths.watchers)]
        marks = [self.paths.watcher(cluster)] if cluster else every
        return max(filter(None, map(self.disk.modified, marks)), default=None)

    def forget_watchers(self) -> None:
        """Empty watchers/. It stays, since release 0.2 trusts an older mark where it is absent."""
        for name in self.disk.names(self.paths.watchers):
            self.disk.remove(self.paths.watchers / name)

    def has_watcher(self, cluster: str | None = None) -> bool:
        """Return whether cron has lately reconciled this cluster's jobs, or any cluster's."""
        last = self.last_cron_pass(cluster)
        return last is not None and self.now() - last < WATCHER_LAPSE
