"""Waits for a job to finish."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from dunscaith.engine.backoff import backoff
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile
from dunscaith.errors import RecordError, WaitTimeoutError
from dunscaith.records.record import Record

# Seconds between two reads of the record, at first and at most.
POLL_INTERVAL = 0.1
LONGEST_POLL_INTERVAL = 1.0


def wait(
    host: Host,
    record: Record,
    timeout: timedelta | None = None,
    warn: Callable[[str], None] = lambda message: None,
    on_poll: Callable[[], object] = lambda: None,
    make_pass: Callable[[Host, Record], Result] = lambda host, job: reconcile(host, [job])[0],
) -> None:
    """Wait until a job has finished and its outputs are uploaded, or `on_poll` returns true.

    The root's owner also reconciles the job, at growing intervals. Other users only read the
    record.
    """
    start = next_pass = time.monotonic()
    intervals, last_warning, ended = backoff(1), "", False
    while True:
        with suppress(OSError):  # the root may be back in a minute, and a pass says what is wrong
            if record.has_news() or time.monotonic() >= next_pass:
                record.refresh()
        if record.state.finished and not ended:
            ended, next_pass, intervals = True, time.monotonic(), backoff(1)
        if host.root.is_mine and _needs_pass(record, due=time.monotonic() >= next_pass):
            result = make_pass(host, record)
            if isinstance(result.error, RecordError):
                raise result.error
            if result.error and str(result.error) != last_warning:
                warn(last_warning := str(result.error))
        if time.monotonic() >= next_pass:
            next_pass = time.monotonic() + next(intervals)
        if _call_on_poll(on_poll) or (record.state.finished and not _awaits_upload(record)):
            return
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout.total_seconds():
            doing = "uploading" if record.state.finished else record.state.state
            raise WaitTimeoutError(f"job {record.id} is still {doing}")
        host.sleep(min(POLL_INTERVAL + waited / 200, LONGEST_POLL_INTERVAL))


def _call_on_poll(on_poll: Callable[[], object]) -> bool:
    """Call `on_poll`, ignoring a file of the root that cannot be read until the next poll."""
    try:
        return bool(on_poll())
    except OSError as error:
        if error.filename is None:  # such as a closed pipe
            raise
        return False


def _needs_pass(record: Record, due: bool) -> bool:
    return due and (not record.state.finished or owes_delivery(record.job, record.state))


def _awaits_upload(record: Record) -> bool:
    return owes_upload(record.job, record.state) and not record.state.upload_error
