"""What a follow-up job does, and a shim that has outlived its supervisor."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import takeover_wait
from dunscaith.engine.reconcile import Result, persist, settle, with_troubled
from dunscaith.errors import RecordError, SchedulerError
from dunscaith.groups.onward import attend_all
from dunscaith.records.record import Record
from dunscaith.records.reports import follow_up_receipt

PATIENCE = timedelta(minutes=4)


def follow_up(host: Host, record: Record, caller: Caller) -> str:
    """Returns what became of the job. Raises if that is worth another try."""
    patience = PATIENCE
    # A follow-up job starts when no takeover is left to wait for, and has a short time limit.
    if caller.own is None and record.job.policy.takes_over:
        patience += takeover_wait(record.job)
    results: list[Result] = []

    def worst() -> Result:
        own = next(each for each in results if each.record is record)
        troubled = (each for each in results if each.is_worth_repeating)
        return own if own.unsettled else next(troubled, own)

    def make_pass() -> Result:
        results[:] = with_troubled(host, results, attend_all(host, record, caller), caller)
        return worst()

    settle(host, make_pass, patience)
    if host.gave_way_to or any(each.unsettled or each.is_worth_repeating for each in results):
        results[:] = persist(host, partial(attend_all, host, record), replace(caller, leaving=True))
    result = worst()
    if isinstance(result.error, RecordError):
        return str(result.error)
    if result.error:
        raise result.error
    if result.is_worth_repeating and not result.outrun:
        raise SchedulerError("no further follow-up job could be queued")
    return follow_up_receipt(record)
