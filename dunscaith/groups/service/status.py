"""A service as people and programs see it. The JSON of these models is a public contract."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from enum import StrEnum

from dunscaith.engine.describe import JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import LONGEST_INTERVAL, reconcile
from dunscaith.errors import WaitTimeoutError
from dunscaith.groups.service.record import Service
from dunscaith.groups.service.tend import tend
from dunscaith.policy.fact import Fact
from dunscaith.query.endpoint import ready_address
from dunscaith.query.pods import Pod
from dunscaith.query.status import present
from dunscaith.records.record import Record
from dunscaith.spec.words import State

GLANCE = 0.5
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


def service_status(host: Host, service: Service, asking: bool = True) -> ServiceStatus:
    """`asking` adds the scheduler's present view to the record's."""
    count, job = service.count(), service.template.job
    if not count.final and (lapse := service.lapse()):
        count = count.model_copy(update={"wanted": 0, "final": True, "reason": lapse})
    records = {n: each for n, each in service.replicas().items() if n < count.wanted}
    if asking:
        jobs = present(host, list(records.values()))
    else:
        jobs = [describe(each, each.state, host.root.now()) for each in records.values()]
    replicas = tuple(map(_replica, records, records.values(), jobs))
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
    waiting: Callable[[ServiceState], bool],
    timeout: timedelta | None,
    warn: Callable[[str], None],
) -> ServiceStatus:
    """The owner's wait makes passes, ever less often, and so scales the service too."""
    start = next_pass = time.monotonic()
    interval = 1.0
    while True:
        if host.root.is_mine and time.monotonic() >= next_pass:
            host.root.open_to_act()
            results = reconcile(host, list(service.replicas().values()))
            for error in filter(
                None, (*(each.error for each in results), tend(host, service).error)
            ):
                warn(str(error))
            next_pass, interval = time.monotonic() + interval, min(interval * 1.5, LONGEST_INTERVAL)
        status = service_status(host, service, asking=False)
        if not waiting(status.state):
            return status
        if timeout is not None and time.monotonic() - start >= timeout.total_seconds():
            raise WaitTimeoutError(f"service {service.id} is still {status.state}")
        host.sleep(GLANCE if status.state is ServiceState.PENDING else interval / 6)


def service_pods(service: Service) -> list[Pod]:
    """A replica's first pod has the replica's name, and its workers add their number."""
    return [
        Pod(record, record.job.name + f"-{rank}" * bool(rank), REPLICA, number, 0, rank)
        for number, record in service.replicas().items()
        for rank in range(record.job.nodes)
    ]


def _replica(number: int, record: Record, job: JobStatus) -> ReplicaStatus:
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
