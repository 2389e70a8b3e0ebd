"""Waits for a job to finish."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile
from dunscaith.engine.retry import LONGEST_INTERVAL
from dunscaith.errors import RecordError, WaitTimeoutError
from dunscaith.records.record import Record

# How often the record is looked at, at first and at the longest.
GLANCE = 0.1
LONGEST_GLANCE = 1.0


def wait(
    host: Host,
    record: Record,
    timeout: timedelta | None = None,
    warn: Callable[[str], None] = lambda message: None,
    glance: Callable[[], object] = lambda: None,
    make_pass: Callable[[Host, Record], Result] = lambda host, one: reconcile(host, [one])[0],
) -> None:
    """The owner's wait makes passes, ever less often. Anyone else's only watches the record.

    It ends early when `glance` returns something true.
    """
    start = next_pass = time.monotonic()
    interval, complaint, ended = 1.0, "", False
    while True:
        with suppress(OSError):  # the root may be back in a minute, and a pass says what is wrong
            if record.has_news() or time.monotonic() >= next_pass:
                record.refresh()
        if record.state.finished and not ended:
            ended, next_pass, interval = True, time.monotonic(), 1.0
        if host.root.is_mine and _needs_pass(record, due=time.monotonic() >= next_pass):
            result = make_pass(host, record)
            if isinstance(result.error, RecordError):
                raise result.error
            if result.error and str(result.error) != complaint:
                warn(complaint := str(result.error))
        if time.monotonic() >= next_pass:
            next_pass, interval = time.monotonic() + interval, min(interval * 1.5, LONGEST_INTERVAL)
        if _glance(glance) or (record.state.finished and not _awaits_upload(record)):
            return
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout.total_seconds():
            doing = "uploading" if record.state.finished else record.state.state
            raise WaitTimeoutError(f"job {record.id} is still {doing}")
        host.sleep(min(GLANCE + waited / 200, LONGEST_GLANCE))


def _glance(glance: Callable[[], object]) -> bool:
    """A file of the root's that cannot be read now is read at the next glance."""
    try:
        return bool(glance())
    except OSError as error:
        if error.filename is None:  # such as a closed pipe
            raise
        return False


def _needs_pass(record: Record, due: bool) -> bool:
    return due and (not record.state.finished or owes_delivery(record.job, record.state))


def _awaits_upload(record: Record) -> bool:
    return owes_upload(record.job, record.state) and not record.state.upload_error
