"""Marks an attempt that was asked to stop, and did not save."""

from contextlib import suppress
from datetime import datetime, timedelta

from dunscaith.engine.observing.checkpoint import is_unchanged
from dunscaith.records.record import Record


class Unsaved:
    def __init__(self, record: Record, attempt: int) -> None:
        self._record, self._mark = record, record.paths.attempt(attempt).unsaved
        self._asked_at: datetime | None = None

    def look(self, asked_at: datetime, now: datetime) -> None:
        """Both times are by this node's clock, which may be ahead of the file server's."""
        directory = self._record.job.local_checkpoint
        if directory is None:
            return
        with suppress(OSError):
            asked_at -= max(now - self._record.now(), timedelta())
            if is_unchanged(directory, asked_at, self._record.job.log_places):
                self._record.disk.touch(self._mark)
                self._asked_at = asked_at

    def look_again(self) -> None:
        """Tasks can go on for some seconds after their attempt's end has been recorded."""
        directory, logs = self._record.job.local_checkpoint, self._record.job.log_places
        if directory and self._asked_at and not is_unchanged(directory, self._asked_at, logs):
            self._asked_at = None
            self._record.disk.discard(self._mark)
