"""Tests whether a follow-up job can start, by queueing one for the finished probe job."""

from datetime import timedelta

from dunscaith.adapter import Handle, Size, SubmitError
from dunscaith.control.doctor.checks import Check, Verdict
from dunscaith.engine.backoff import backoff
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import is_pending_or_running
from dunscaith.engine.queueing.follow_up_size import (
    NO_SIZE,
    SIZE_NAMES,
    larger,
    least_size,
    partition,
)
from dunscaith.engine.request import trial_follow_up
from dunscaith.errors import WaitTimeoutError
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.records.record import Record
from dunscaith.records.reports import read_follow_up_log
from dunscaith.records.site import Topic, remember
from dunscaith.submitting.checks import CHEAPER_REMEDY

NAME = "follow-up"
TIMEOUT_REMEDY = "try again with a longer --timeout"
LONGEST_POLL_INTERVAL = 15


def try_follow_up(host: Host, record: Record, timeout: timedelta) -> Check:
    """Find the smallest follow-up job that starts at this site, and cache its size."""
    root, job, scheduler = host.root, record.job, host.scheduler(record)
    deadline = host.monotonic() + timeout.total_seconds()
    try:
        # The probe job counts against the site's submit limit until it has left the queue.
        _await_end(host, record, record.state.attempt.handle, deadline)
        finding = least_size(root, job, scheduler)
        while finding.size != NO_SIZE and (
            trouble := _try_size(host, record, finding.size, deadline)
        ):
            finding = larger(finding, trouble) or finding.model_copy(update={"size": NO_SIZE})
    except WaitTimeoutError as error:
        return Check(NAME, Verdict.WARNING, f"it did not start in time: {error}", TIMEOUT_REMEDY)
    if finding.size == NO_SIZE:
        return Check(NAME, Verdict.WARNING, f"none starts: {finding.trouble}", WATCHER_REMEDY)
    about = {"topic": Topic.LEAST_FOLLOW_UP, "about": partition(root, job, scheduler)}
    remember(root, job.cluster, finding.model_copy(update=about))
    detail = f"it starts with {SIZE_NAMES[Size(finding.size)]}"
    if finding.whole_nodes:
        return Check(NAME, Verdict.WARNING, f"{detail}, and is given a whole node", CHEAPER_REMEDY)
    if finding.size > Size.SMALL:
        return Check(
            NAME, Verdict.WARNING, f"{detail}, and no less: {finding.trouble}", CHEAPER_REMEDY
        )
    return Check(NAME, Verdict.OK, detail)


def _try_size(host: Host, record: Record, size: int, deadline: float) -> str | None:
    """Run a follow-up job of this size. Return why it made no pass, or None if it made one."""
    scheduler = host.scheduler(record)
    request = trial_follow_up(record.job, host.root.paths, Size(size))
    record.disk.write(request.script, scheduler.script(request).encode(errors="surrogateescape"))
    try:
        handle = scheduler.submit(request)
    except SubmitError as error:
        return str(error)
    try:
        if short := scheduler.shortfall(handle):
            return short.reason
        if blocked := _await_end(host, record, handle, deadline):
            return blocked
    finally:
        scheduler.cancel(handle)
    log = read_follow_up_log(record, request.log)
    return None if log.has_receipt else f"it did not reconcile: {log.tail}"


def _await_end(host: Host, record: Record, handle: Handle | None, deadline: float) -> str | None:
    """Wait until a Slurm job has left the queue, and return None.

    Return Slurm's reason at once if the job is blocked, so that no wait could make it start.
    """
    intervals = backoff(0.75, LONGEST_POLL_INTERVAL)
    while True:
        runs = host.scheduler(record).queue(handle.cluster if handle else None)
        run = next(
            (each for each in runs if each.handle == handle and is_pending_or_running(each)), None
        )
        if run is None or run.blocked:
            return run.reason if run else None
        if host.monotonic() > deadline:
            raise WaitTimeoutError(run.reason or "it is still running")
        host.sleep(next(intervals))
