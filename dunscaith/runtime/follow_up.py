"""What a follow-up job does, and a shim that has outlived its supervisor."""

from dataclasses import replace
from datetime import timedelta

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import settle
from dunscaith.engine.takeover import takeover_wait
from dunscaith.errors import RecordError
from dunscaith.groups.onward import attend
from dunscaith.records.record import Record

PATIENCE = timedelta(minutes=4)


def follow_up(host: Host, record: Record, caller: Caller) -> str:
    """Returns what became of the job. Raises if that is worth another try."""
    patience = PATIENCE + takeover_wait(record.job) * record.job.policy.takes_over
    result = settle(host, lambda: attend(host, record, caller), patience)
    if result.unsettled:
        result = attend(host, record, replace(caller, leaving=True))
    if isinstance(result.error, RecordError):
        return str(result.error)
    if result.error:
        raise result.error
    return f"job {record.id} is {record.state.state}"
