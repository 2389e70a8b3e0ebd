"""What a pass does for a service, and its owner's words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from dunscaith.control.actions import cancel, left_to_a_pass
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile
from dunscaith.errors import BadInputError, DunscaithError, readable
from dunscaith.groups.service.record import Bounds, Count, Service, living_service, services
from dunscaith.groups.service.replicas import align
from dunscaith.groups.service.scaling import next_count, waiting_requests
from dunscaith.query.endpoint import ask, ready_address
from dunscaith.records.record import Record
from dunscaith.records.secrets import server_key
from dunscaith.submitting import enqueue
from dunscaith.submitting.plan import Plan


@dataclass
class Tended:
    """What a pass did for one service."""

    id: str
    deeds: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    error: DunscaithError | None = None


def launch(host: Host, plan: Plan, bounds: Bounds) -> Service:
    """If an error has a `job_id`, that service lives on."""
    if other := living_service(host.root, bounds.name):
        raise BadInputError(
            f"service {other.id} is named {bounds.name} too; run `dunscaith down {bounds.name}` "
            "first, or pass --name"
        )
    service = Service(host.root.open_to_act(), plan.job.id)
    group = {"service": service.id, "ttl_from": host.root.now()}
    service.create(bounds, plan.job.model_copy(update=group), plan.private)
    for record in align(service):
        try:
            enqueue.queue(host, record)
        except DunscaithError as error:
            if record.state.finished:
                take_down(host, service, f"{record.job.name} could not be launched")
            error.job_id = None if record.state.finished else service.id
            raise
    return service


def scale(host: Host, service: Service, wanted: int) -> None:
    bounds = service.bounds
    if wanted and not bounds.min <= wanted <= bounds.max:
        raise BadInputError(f"its replicas are from {bounds.min} to {bounds.max}, or 0 to stop it")
    if wanted:
        enqueue.refuse_if_paused(host.root)
    if service.lapse():
        take_down(host, service)
    if not _recount(service, wanted, f"its owner asked for {wanted} replicas", final=False):
        raise DunscaithError(f"service {service.id} is down; launch its manifest again")
    _carry_out(host, service)


def take_down(host: Host, service: Service, reason: str = "its owner took it down") -> None:
    try:
        _recount(service, 0, service.lapse() or reason, final=True)
    except OSError as error:
        for record in service.replicas().values():
            cancel(host, record)
        raise DunscaithError(
            f"{readable(error)}\nthe replicas of service {service.id} are stopped; take it down "
            "again once the record root can be written"
        ) from None
    _carry_out(host, service)


def tend_all(host: Host, results: Sequence[Result]) -> Iterator[Tended]:
    """Follows a pass over the jobs. A cleared service counts only while it has a job left."""
    living = {each.context.job.service for each in results if each.context}
    for service in services(host.root):
        if service.id in living or not service.is_cleared:
            yield tend(host, service)


def tend(host: Host, service: Service) -> Tended:
    tended = Tended(service.id)
    try:
        count, lapse = service.count(), service.lapse()
        if not count.final and (change := (0, lapse) if lapse else _scaled(service, count)):
            wanted, reason = change
            if service.recount(count, wanted, reason, by_owner=False, final=not wanted):
                tended.deeds.append(f"from {count.wanted} replicas to {wanted}: {reason}")
        tended.results = reconcile(host, align(service))
    except Exception as error:
        tended.error = readable(error)
    return tended


def _recount(service: Service, wanted: int, reason: str, final: bool) -> bool:
    while not (count := service.count()).final:
        if service.recount(count, wanted, reason, by_owner=True, final=final):
            return True
    return False


def _carry_out(host: Host, service: Service) -> None:
    for result in reconcile(host, align(service)):
        if result.error:
            raise left_to_a_pass(result.error)
        if result.record.state.never_queued and (end := result.record.state.attempt.end):
            raise DunscaithError(f"{result.record.job.name} was not queued: {end.ending.detail}")
        if not (result.record.job.queue or result.record.state.finished):
            enqueue.queue(host, result.record)


def _scaled(service: Service, count: Count) -> tuple[int, str] | None:
    root, bounds = service.root, service.bounds
    if max(bounds.min, 1) == bounds.max:
        return None
    waiting = [_waiting(each) for each in service.replicas().values() if not each.state.finished]
    if any(waiting):
        root.disk.touch(service.paths.busy)
    steady, busy = root.now() - count.at, root.disk.modified(service.paths.busy)
    idle = root.now() - busy if busy else timedelta.max
    wanted = next_count(bounds, count.wanted, waiting, steady, idle) if count.wanted else 0
    if wanted > count.wanted:
        return wanted, f"{sum(filter(None, waiting)):g} requests are waiting"
    return (wanted, "no request has waited lately") if wanted < count.wanted else None


def _waiting(record: Record) -> float | None:
    address = ready_address(record)
    answer = ask(address, "/metrics", server_key(record)) if address else None
    return waiting_requests(answer.text) if answer else None
