"""The owner's words to a service."""

from dunscaith.actions.job import cancel, left_to_a_pass
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import BadInputError, DunscaithError, readable
from dunscaith.groups.service.record import Bounds, Service, living_service
from dunscaith.groups.service.replicas import align
from dunscaith.submitting import enqueue
from dunscaith.submitting.plan import Plan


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
