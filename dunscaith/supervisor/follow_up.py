"""Make passes over a job whose supervisor may be gone.

This is the work of a follow-up job. An orphaned shim, a sentinel and a replaced supervisor do the
same.
"""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import takeover_wait
from dunscaith.engine.reconcile import Result
from dunscaith.engine.repeat_passes import retry_transient, until_done, with_earlier_failures
from dunscaith.errors import RecordError, SchedulerError
from dunscaith.groups.related import reconcile_all_related
from dunscaith.records.record import Record
from dunscaith.records.reports import follow_up_receipt

TIMEOUT = timedelta(minutes=4)


def follow_up(host: Host, record: Record, caller: Caller) -> str:
    """Make passes until the job needs no more, or else queue another follow-up job.

    Return a line for the log. Raise if the batch script should start this process again.
    """
    timeout = TIMEOUT
    # A follow-up job starts when no takeover is left to wait for, and has a short time limit.
    if caller.own is None and record.job.policy.takes_over:
        timeout += takeover_wait(record.job)
    results: list[Result] = []

    def worst() -> Result:
        own = next(each for each in results if each.record is record)
        failed = (each for each in results if each.failed_transiently)
        return own if own.needs_retry else next(failed, own)

    def make_pass() -> Result:
        results[:] = with_earlier_failures(
            host, results, reconcile_all_related(host, record, caller), caller
        )
        return worst()

    until_done(host, make_pass, timeout)
    if host.made_room_for or any(each.needs_retry or each.failed_transiently for each in results):
        leaving = replace(caller, leaving=True)
        results[:] = retry_transient(host, partial(reconcile_all_related, host, record), leaving)
    result = worst()
    if isinstance(result.error, RecordError):
        return str(result.error)
    if result.error:
        raise result.error
    if result.failed_transiently and not result.outrun:
        raise SchedulerError("no further follow-up job could be queued")
    reasons = dict.fromkeys(result.context.retry_reasons if result.context else ())
    return "; ".join((follow_up_receipt(record), *reasons))
