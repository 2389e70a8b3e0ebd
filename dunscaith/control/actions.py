"""The owner's word. No rule fires and no budget is spent."""

from collections.abc import Callable, Mapping

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.policy.evidence import Actor
from dunscaith.records import events as e
from dunscaith.records.record import Record
from dunscaith.records.state import JobState
from dunscaith.submit.create import reopen
from dunscaith.submit.enqueue import queue, refuse_if_paused


def cancel(host: Host, record: Record) -> None:
    """Recorded first, so that it holds even while the scheduler is out of reach."""

    def word(state: JobState) -> e.Event | None:
        return e.Cancelled() if state.can_be_cancelled(host.root.now()) else None

    _give(host, record, word)


def hold(host: Host, record: Record) -> None:
    def word(state: JobState) -> e.Event | None:
        _refuse_if_finished(record)
        # Over a rule's hold too, which takes away its deadline.
        return None if state.hold and state.hold.actor is not Actor.RULE else e.HoldAsked()

    _give(host, record, word)


def release(host: Host, record: Record) -> None:
    def word(state: JobState) -> e.Event | None:
        _refuse_if_finished(record)
        if state.hold and state.hold.actor is Actor.ADMINISTRATOR:
            raise DunscaithError(f"an administrator holds job {record.id}; ask them to release it")
        return e.ReleaseAsked() if state.hold else None

    _catch_up(host, record)
    _give(host, record, word)


def resubmit(host: Host, record: Record, secrets: Mapping[str, str] | None = None) -> None:
    if service := record.job.service:
        raise BadInputError(f"job {record.id} is a replica; run `dunscaith scale {service} COUNT`")
    refuse_if_paused(host.root)
    _catch_up(host, record)
    host.scheduler(record).confirm()
    reopen(host.root, record, secrets or {})
    queue(host, record)


def _refuse_if_finished(record: Record) -> None:
    if record.state.finished:
        raise DunscaithError(f"job {record.id} is already {record.state.state}")


def _catch_up(host: Host, record: Record) -> None:
    if not record.refresh().finished:
        reconcile(host, [record], Caller(notify_timeout=0))


def _give(host: Host, record: Record, word: Callable[[JobState], e.Event | None]) -> None:
    while (event := word(record.refresh())) and not record.append(event):
        pass
    [result] = reconcile(host, [record])
    if result.error:
        raise type(result.error)(
            f"{result.error}\nit is recorded, and the next `dunscaith reconcile` carries it out"
        )
