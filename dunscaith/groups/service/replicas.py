"""Brings a service's jobs into line with its count."""

from dunscaith.errors import DunscaithError
from dunscaith.groups.service.record import Count, Service
from dunscaith.records.events import Cancelled
from dunscaith.records.record import Record
from dunscaith.records.state import JobState
from dunscaith.spec.words import State
from dunscaith.submitting.create import holder, open_job, reopen


def align(service: Service) -> list[Record]:
    """Open and cancel jobs, and return them for a pass to act on."""
    changed: dict[str, Record] = {}
    done = None
    # Whoever changed the count meanwhile may not have seen what was opened here.
    while (count := service.count()) != done:
        for number in range(service.bounds.max):
            step = _start if number < count.wanted else _end
            if record := step(service, number, count):
                changed[record.id] = record
        done = count
    if count.final:
        # One that has failed would keep its secrets for a resubmit that can never come.
        for record in service.replicas().values():
            if record.state.outcome is State.FAILED:
                record.disk.remove(record.paths.secrets(record.state.first_attempt))
        service.root.disk.remove_tree(service.template.paths.private)
    return list(changed.values())


def _start(service: Service, number: int, count: Count) -> Record | None:
    record = _replica(service, number)
    if record is None:
        return open_job(service.root, *service.new_member(number))
    if not (record.state.finished and _may_reopen(record.state, count)):
        return None
    template = service.template
    try:
        reopen(service.root, record, template.read_private(template.paths.secrets(1)))
    except DunscaithError:
        if record.refresh().finished:  # or another pass came first
            raise
    return record


def _may_reopen(state: JobState, count: Count) -> bool:
    """One that escalated, or that a person cancelled, waits for its owner."""
    if state.outcome is State.CANCELLED and state.note not in ("", Cancelled().reason):
        return True
    newer = state.attempt.end is not None and count.at > state.attempt.end.at
    return newer and (count.by_owner or state.never_queued)


def _end(service: Service, number: int, count: Count) -> Record | None:
    record, cancel = _replica(service, number), Cancelled(reason=count.reason)
    while record and record.state.can_be_cancelled(service.root.now()):
        if record.append(cancel):
            return record
    return None


def _replica(service: Service, number: int) -> Record | None:
    holder(service.root, service.key(number))  # completes an opening whose writer died
    return service.member(number)
