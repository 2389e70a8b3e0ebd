"""Describes a service, and waits for it. The JSON of these models is a public contract."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from enum import StrEnum

from dunscaith.engine.backoff import backoff
from dunscaith.engine.describe import JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import WaitTimeoutError
from dunscaith.groups.service.record import Service
from dunscaith.groups.service.sync import sync_service
from dunscaith.policy.fact import Fact
from dunscaith.query.endpoint import ready_address
from dunscaith.query.pods import Pod
from dunscaith.query.status import present
from dunscaith.records.record import Record
from dunscaith.spec.words import State

# Seconds between two reads of a service that is starting.
POLL_INTERVAL = 0.5
REPLICA = "replica"


class ServiceState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"  # a replica is ready
    STOPPED = "stopped"
    ESCALATED = "escalated"  # every replica has given up
    CANCELLED = "cancelled"


class ReplicaStatus(Fact):
    replica: int
    id: str
    name: str
    state: State
    cause: str
    detail: str
    url: str | None


class ServiceStatus(Fact):
    id: str
    name: str
    description: str
    state: ServiceState
    min: int
    max: int
    wanted: int
    # Why that many are wanted.
    reason: str
    created: datetime
    expires: datetime | None
    replicas: tuple[ReplicaStatus, ...]


def service_status(host: Host, service: Service, ask_scheduler: bool = True) -> ServiceStatus:
    """Describe a service from its record, and with `ask_scheduler` from the queue as well."""
    count, job = service.count(), service.template.job
    if not count.final and (expired := service.expiry_reason()):
        count = count.model_copy(update={"wanted": 0, "final": True, "reason": expired})
    records = {n: each for n, each in service.replicas().items() if n < count.wanted}
    if ask_scheduler:
        jobs = present(host, list(records.values()))
    else:
        jobs = [describe(each, each.state, host.root.now()) for each in records.values()]
    replicas = tuple(map(_replica_status, records, records.values(), jobs))
    if not count.wanted:
        state = ServiceState.CANCELLED if count.final else ServiceState.STOPPED
    elif any(each.url for each in replicas):
        state = ServiceState.RUNNING
    elif replicas and all(each.state.finished for each in replicas):
        state = ServiceState.ESCALATED
    else:
        state = ServiceState.PENDING
    return ServiceStatus(
        **service.bounds.model_dump(include={"name", "min", "max"}),
        id=service.id,
        description=job.description,
        state=state,
        wanted=count.wanted,
        reason=count.reason,
        created=job.created,
        expires=job.expiry(job.created),
        replicas=replicas,
    )


def await_service(
    host: Host,
    service: Service,
    keep_waiting: Callable[[ServiceState], bool],
    timeout: timedelta | None,
    warn: Callable[[str], None],
) -> ServiceStatus:
    """Wait for as long as `keep_waiting` holds for the service's state, and return its status.

    The owner's wait makes passes at growing intervals, and so scales the service too.
    """
    start = next_pass = time.monotonic()
    intervals = backoff(1)
    interval = next(intervals)
    while True:
        if host.root.is_mine and time.monotonic() >= next_pass:
            host.root.open_to_act()
            results = reconcile(host, list(service.replicas().values()))
            errors = [*(each.error for each in results), sync_service(host, service).error]
            for error in filter(None, errors):
                warn(str(error))
            next_pass, interval = time.monotonic() + interval, next(intervals)
        status = service_status(host, service, ask_scheduler=False)
        if not keep_waiting(status.state):
            return status
        if timeout is not None and time.monotonic() - start >= timeout.total_seconds():
            raise WaitTimeoutError(f"service {service.id} is still {status.state}")
        host.sleep(POLL_INTERVAL if status.state is ServiceState.PENDING else interval / 6)


def service_pods(service: Service) -> list[Pod]:
    """List every replica's pods. The first has the replica's name, and the rest add their rank."""
    return [
        Pod(
            record,
            f"{record.job.name}-{rank}" if rank else record.job.name,
            REPLICA,
            number,
            0,
            rank,
        )
        for number, record in service.replicas().items()
        for rank in range(record.job.nodes)
    ]


def _replica_status(number: int, record: Record, job: JobStatus) -> ReplicaStatus:
    address = ready_address(record)
    ending = next((each.detail for each in reversed(job.attempts) if each.detail), "")
    starting = "its server does not answer yet" if job.state is State.RUNNING else job.reason
    return ReplicaStatus(
        replica=number,
        id=job.id,
        name=job.name,
        state=job.state,
        cause=job.cause,
        detail="" if address else ending if job.state.finished else starting,
        url=address and f"http://{address}",
    )
