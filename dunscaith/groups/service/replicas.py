"""Opens and cancels a service's replicas, so that they match its count."""

from dunscaith.errors import DunscaithError
from dunscaith.groups.service.record import Count, Service
from dunscaith.records.events import Cancelled
from dunscaith.records.keys import member_key
from dunscaith.records.record import Record
from dunscaith.records.state import JobState
from dunscaith.spec.words import State
from dunscaith.submitting.create import key_holder, open_job, reopen


def align_replicas(service: Service) -> list[Record]:
    """Open and cancel replicas in the record, and return those that changed. They need a pass."""
    changed: dict[str, Record] = {}
    aligned_to = None
    # A process that has changed the count meanwhile may have missed the jobs that were opened here.
    while (count := service.count()) != aligned_to:
        for number in range(service.bounds.max):
            step = _start if number < count.wanted else _cancel
            if record := step(service, number, count):
                changed[record.id] = record
        aligned_to = count
    if count.final:
        # A failed replica would keep its secrets for a resubmit that can never come.
        for record in service.replicas().values():
            if record.state.outcome is State.FAILED:
                record.disk.remove(record.paths.secrets(record.state.first_attempt))
        service.root.disk.remove_tree(service.template.paths.private)
    return list(changed.values())


def _start(service: Service, number: int, count: Count) -> Record | None:
    """Open a replica, or reopen a finished one. Return its record if either was done."""
    record = _replica(service, number)
    if record is None:
        return open_job(service.root, *service.new_replica(number))
    if not (record.state.finished and _may_reopen(record.state, count)):
        return None
    template = service.template
    try:
        reopen(service.root, record, template.read_private(template.paths.secrets(1)))
    except DunscaithError:
        if record.refresh().finished:  # otherwise another pass has reopened it
            raise
    return record


def _may_reopen(state: JobState, count: Count) -> bool:
    """Tell whether a finished replica is to run again under this count.

    A replica that an earlier count cancelled always is. One that escalated, or that a person
    cancelled, waits for its owner to set a new count. One that was never queued needs any new
    count.
    """
    if state.outcome is State.CANCELLED and state.note not in ("", Cancelled().reason):
        return True
    is_count_newer = state.attempt.end is not None and count.at > state.attempt.end.at
    return is_count_newer and (count.by_owner or state.never_queued)


def _cancel(service: Service, number: int, count: Count) -> Record | None:
    """Record a replica's cancel. Return its record, or None if there was nothing to cancel."""
    record, cancel = _replica(service, number), Cancelled(reason=count.reason)
    while record and record.state.can_be_cancelled(service.root.now()):
        if record.append(cancel):
            return record
    return None


def _replica(service: Service, number: int) -> Record | None:
    """Read a replica, first completing its opening if the process that began that has died."""
    key_holder(service.root, member_key(service.id, number))
    return service.replica(number)
