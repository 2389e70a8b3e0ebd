"""Repeat passes, for a process that has to see its work done before it exits."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from dunscaith.engine.backoff import BRIEF_TIMEOUT, backoff, tries
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile


def until_done(host: Host, make_pass: Callable[[], Result], timeout: timedelta) -> Result:
    """Make passes over a job, ever less often, until one needs no retry or the time is up."""
    waited, intervals = 0.0, backoff(1)
    while True:
        result = make_pass()
        # A caller that has cancelled its own job to make room has only moments left.
        if not result.needs_retry or waited >= timeout.total_seconds() or host.made_room_for:
            return result
        host.sleep(interval := next(intervals))
        waited += interval


def retry_transient(
    host: Host,
    make_passes: Callable[[Caller], list[Result]],
    caller: Caller,
    timeout: timedelta = BRIEF_TIMEOUT,
) -> list[Result]:
    """Repeat passes quickly while any fails transiently, unless a watcher will do so later."""
    results: list[Result] = []
    for number in tries(host, timeout):
        again = replace(caller, leaving=True) if number else caller
        results = with_earlier_failures(host, results, make_passes(again), again)
        if not any(each.failed_transiently for each in results):
            break
        if any(each.context and each.context.is_watched for each in results[:1]):
            break
    return results


def with_earlier_failures(
    host: Host, earlier: list[Result], results: list[Result], caller: Caller
) -> list[Result]:
    """Add a pass over each job that failed transiently in `earlier` and is missing from `results`.

    Passes stop reaching a dependent job once it is queued, though its follow-up job may not be.
    """
    reached = {each.record.id for each in results}
    failed = {each.record.id: each.record for each in earlier if each.failed_transiently}
    left = [record for job_id, record in failed.items() if job_id not in reached]
    return results + reconcile(host, left, replace(caller, leaving=True)) if left else results
