"""What a pass does for a service."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile
from dunscaith.errors import DunscaithError, readable
from dunscaith.groups.service.record import Count, Service, services
from dunscaith.groups.service.replicas import align
from dunscaith.groups.service.scaling import next_count, waiting_requests
from dunscaith.query.endpoint import ask, ready_address
from dunscaith.records.record import Record
from dunscaith.records.secrets import server_key


@dataclass
class Tended:
    """What a pass did for one service."""

    id: str
    deeds: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    error: DunscaithError | None = None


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


def end_if_lapsed(host: Host, record: Record) -> None:
    """Whoever sees a replica reach the ttl takes its service down, since no pass may follow."""
    with suppress(DunscaithError, OSError):  # the next pass says what is wrong
        if record.job.service and record.job.lapse(record.job.created, host.root.now()):
            tend(host, Service(host.root, record.job.service))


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
