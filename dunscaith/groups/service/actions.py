"""Launches, scales and takes down a service, for its owner."""

from dunscaith.actions.job import cancel, not_yet_applied
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import BadInputError, DunscaithError, readable
from dunscaith.groups.service.record import Bounds, Service, live_service_named
from dunscaith.groups.service.replicas import align_replicas
from dunscaith.submitting import enqueue
from dunscaith.submitting.plan import Plan


def launch(host: Host, plan: Plan, bounds: Bounds) -> Service:
    """Create a service and queue its first replicas.

    If the error that is raised has a `job_id`, the service with that id lives on.
    """
    if other := live_service_named(host.root, bounds.name):
        raise BadInputError(
            f"service {other.id} is named {bounds.name} too; run `dunscaith down {bounds.name}` "
            "first, or pass --name"
        )
    service = Service(host.root.open_to_act(), plan.job.id)
    group = {"service": service.id, "ttl_from": host.root.now()}
    service.create(bounds, plan.job.model_copy(update=group), plan.private)
    for record in align_replicas(service):
        try:
            enqueue.queue(host, record)
        except DunscaithError as error:
            if record.state.finished:
                take_down(host, service, f"{record.job.name} could not be launched")
            error.job_id = None if record.state.finished else service.id
            raise
    return service


def scale(host: Host, service: Service, wanted: int) -> None:
    """Set the count of replicas. Zero stops the service, and a later count starts it again."""
    bounds = service.bounds
    if wanted and not bounds.min <= wanted <= bounds.max:
        raise BadInputError(f"its replicas are from {bounds.min} to {bounds.max}, or 0 to stop it")
    if wanted:
        enqueue.refuse_if_paused(host.root)
    if service.expiry_reason():
        take_down(host, service)
    if not _set_count(service, wanted, f"its owner asked for {wanted} replicas", final=False):
        raise DunscaithError(f"service {service.id} is down; launch its manifest again")
    _reconcile_replicas(host, service)


def take_down(host: Host, service: Service, reason: str = "its owner took it down") -> None:
    """End a service for good. If the root cannot be written, stop its replicas and raise."""
    try:
        _set_count(service, 0, service.expiry_reason() or reason, final=True)
    except OSError as error:
        for record in service.replicas().values():
            cancel(host, record)
        raise DunscaithError(
            f"{readable(error)}\nthe replicas of service {service.id} are stopped; take it down "
            "again once the record root can be written"
        ) from None
    _reconcile_replicas(host, service)


def _set_count(service: Service, wanted: int, reason: str, final: bool) -> bool:
    """Record a count, trying again after a race. Return False if the service is down."""
    while not (count := service.count()).final:
        if service.set_count(count, wanted, reason, by_owner=True, final=final):
            return True
    return False


def _reconcile_replicas(host: Host, service: Service) -> None:
    """Open and cancel replicas to match the count, and tell the scheduler. Raise if that fails."""
    for result in reconcile(host, align_replicas(service)):
        if result.error:
            raise not_yet_applied(result.error)
        if result.record.state.never_queued and (end := result.record.state.attempt.end):
            raise DunscaithError(f"{result.record.job.name} was not queued: {end.ending.detail}")
        if not (result.record.job.queue or result.record.state.finished):
            enqueue.queue(host, result.record)
