"""Does a service's part of a pass: ends it at its ttl, scales it, and aligns its replicas."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result, reconcile
from dunscaith.errors import DunscaithError, readable
from dunscaith.groups.service.record import Count, Service, services
from dunscaith.groups.service.replicas import align_replicas
from dunscaith.groups.service.scaling import next_count, waiting_requests
from dunscaith.query.endpoint import ask, ready_address
from dunscaith.records.record import Record
from dunscaith.records.secrets import server_key


@dataclass
class SyncResult:
    """What a pass did for one service."""

    id: str
    # A sentence for each change of the count.
    changes: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    error: DunscaithError | None = None


def sync_services(host: Host, results: Sequence[Result]) -> Iterator[SyncResult]:
    """Sync every service that is not cleaned up, or that has a replica among a pass's results."""
    with_jobs = {each.context.job.service for each in results if each.context}
    for service in services(host.root):
        if service.id in with_jobs or not service.is_cleaned_up:
            yield sync_service(host, service)


def sync_service(host: Host, service: Service) -> SyncResult:
    """Record any new count, and make a pass over the replicas that it changes. Never raise."""
    result = SyncResult(service.id)
    try:
        count, expired = service.count(), service.expiry_reason()
        if not count.final and (change := (0, expired) if expired else _autoscale(service, count)):
            wanted, reason = change
            if service.set_count(count, wanted, reason, by_owner=False, final=not wanted):
                result.changes.append(f"from {count.wanted} replicas to {wanted}: {reason}")
        result.results = reconcile(host, align_replicas(service))
    except Exception as error:
        result.error = readable(error)
    return result


def take_down_if_expired(host: Host, record: Record) -> None:
    """Take a replica's service down if the ttl has passed, since no later pass may come."""
    with suppress(DunscaithError, OSError):  # the next pass reports the error
        if record.job.service and record.job.lapse(record.job.created, host.root.now()):
            sync_service(host, Service(host.root, record.job.service))


def _autoscale(service: Service, count: Count) -> tuple[int, str] | None:
    """Read the replicas' metrics. Return a new count and its reason, or None for no change."""
    root, bounds = service.root, service.bounds
    if max(bounds.min, 1) == bounds.max:
        return None
    waiting = [
        _read_metric(each) for each in service.replicas().values() if not each.state.finished
    ]
    if any(waiting):
        root.disk.touch(service.paths.busy)
    since_change, busy = root.now() - count.at, root.disk.modified(service.paths.busy)
    since_busy = root.now() - busy if busy else timedelta.max
    wanted = (
        next_count(bounds, count.wanted, waiting, since_change, since_busy) if count.wanted else 0
    )
    if wanted > count.wanted:
        return wanted, f"{sum(filter(None, waiting)):g} requests are waiting"
    return (wanted, "no request has waited lately") if wanted < count.wanted else None


def _read_metric(record: Record) -> float | None:
    address = ready_address(record)
    answer = ask(address, "/metrics", server_key(record)) if address else None
    return waiting_requests(answer.text) if answer else None
