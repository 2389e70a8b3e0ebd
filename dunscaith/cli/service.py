"""dunscaith url, key, scale and stop"""

import getpass
import socket
from collections.abc import Iterator
from datetime import timedelta

import click

from dunscaith.cli import options
from dunscaith.cli.text import clock, field, show, show_json, table, tell
from dunscaith.control.wait import wait
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.groups.service import actions
from dunscaith.groups.service.record import Service, find_service
from dunscaith.groups.service.status import (
    ServiceState,
    ServiceStatus,
    await_service,
    service_status,
)
from dunscaith.query.endpoint import ready_address
from dunscaith.records.lookup import find_job
from dunscaith.records.record import Record
from dunscaith.records.secrets import server_key


@click.command()
@options.job_argument
@click.option("--timeout", metavar="D", callback=options.duration, help="Exit 124 after this long.")
@options.json_option
@options.root_option
def url(job: str, timeout: timedelta | None, as_json: bool) -> None:
    """Wait until a dev or a serve answers, and print where.

    Each replica that is ready has a line.

    \b
    Example: dunscaith url notebook
    """
    host, tunnel = options.host(), None
    if service := find_service(host.root, job):
        urls = [each.url for each in await_ready(host, service, timeout).replicas if each.url]
    else:
        record = _with_server(host, job)
        address = await_job(host, record, timeout)
        urls, port = [f"http://{address}"], address.rpartition(":")[2]
        tunnel = f"ssh -N -L {port}:{address} {getpass.getuser()}@{socket.getfqdn()}"
    if as_json:
        show_json({"urls": urls, "tunnel": tunnel})
        return
    show(*urls, *filter(None, [tunnel]))
    if tunnel:
        tell(f"with that tunnel open http://localhost:{port}; the token is `dunscaith key {job}`")


@click.command()
@options.job_argument
@options.root_option
def key(job: str) -> None:
    """Print a dev's token or a serve's API key.

    \b
    Example: curl -H "Authorization: Bearer $(dunscaith key qwen)" $(dunscaith url qwen)/v1/models
    """
    host = options.host()
    service = find_service(host.root, job)
    record = service.template if service else _with_server(host, job)
    host.root.open_to_act()
    if service and service.expiry_reason():
        actions.take_down(host, service)
    if (found := server_key(record)) is None:
        raise DunscaithError(f"{record.id} has ended, and its key has been removed")
    show(found)


@click.command()
@options.job_argument
@click.argument("count", type=click.IntRange(0))
@options.json_option
@options.root_option
def scale(job: str, count: int, as_json: bool) -> None:
    """Set how many replicas a serve has.

    Those that have given up are tried again.

    \b
    Example: dunscaith scale qwen 3
    """
    _scale(job, count, as_json)


@click.command()
@options.job_argument
@options.json_option
@options.root_option
def stop(job: str, as_json: bool) -> None:
    """Take a serve to no replicas, from which scale starts it again.

    \b
    Example: dunscaith stop qwen
    """
    _scale(job, 0, as_json)


def await_ready(host: Host, service: Service, timeout: timedelta | None) -> ServiceStatus:
    status = await_service(host, service, ServiceState.PENDING.__eq__, timeout, tell)
    if status.state is not ServiceState.RUNNING:
        raise DunscaithError("\n".join(render_service(status)))
    return status


def await_job(host: Host, record: Record, timeout: timedelta | None) -> str:
    """Wait until a job's server answers, and return its address.

    For a job with no server, wait until the job runs, and return an empty string.
    """
    address = None

    def is_up() -> bool:
        nonlocal address
        address = ready_address(record)
        return bool(address if record.job.server else record.state.attempt.claim)

    if host.root.is_mine:
        host.root.open_to_act()
    wait(host, record, timeout, tell, is_up)
    if record.state.finished and (end := record.state.attempt.end):
        raise DunscaithError(f"job {record.id} is {record.state.state}: {end.ending.detail}")
    return address or ""


def wait_for_service(host: Host, service: Service, timeout: timedelta | None, as_json: bool) -> int:
    """Reconcile a service until it is no longer pending or running. Return the exit code."""
    serving = (ServiceState.PENDING, ServiceState.RUNNING)
    status = await_service(host, service, serving.__contains__, timeout, tell)
    if as_json:
        show_json(status.model_dump(mode="json"))
    tell(*render_service(status))
    return int(status.state is ServiceState.ESCALATED)


def tell_outcome(host: Host, service: Service) -> ServiceStatus:
    status = service_status(host, service, ask_scheduler=False)
    tell(f"service {status.id} is {status.state}: {status.reason}")
    return status


def render_service(status: ServiceStatus) -> Iterator[str]:
    yield f"{status.id}  {status.name}  {status.state}"
    yield from field("About", status.description)
    yield from field("Count", f"{status.wanted}, of {status.min} to {status.max}: {status.reason}")
    yield from field("Expires", clock(status.expires) if status.expires else "")
    rows = [(str(each.replica), each.id, each.state, each.url or "-") for each in status.replicas]
    header, *lines = table([("#", "Job", "State", "Address"), *rows])
    yield from ("", header) if rows else ()
    for replica, line in zip(status.replicas, lines, strict=True):
        yield line
        yield from field("", replica.detail, indent=3)
    if status.state in (ServiceState.STOPPED, ServiceState.ESCALATED):
        count = status.wanted or status.min or 1
        yield from field("Next", f"nothing, unless you run `dunscaith scale {status.name} {count}`")


def _scale(reference: str, count: int, as_json: bool) -> None:
    host = options.host()
    if (service := find_service(host.root, reference)) is None:
        job = find_job(host.root, reference)
        raise BadInputError(f"job {job.id} is not a serve; `dunscaith down` ends it")
    host.root.open_to_act()
    actions.scale(host, service, count)
    status = tell_outcome(host, service)
    if as_json:
        show_json(status.model_dump(mode="json"))


def _with_server(host: Host, reference: str) -> Record:
    record = find_job(host.root, reference)
    if record.job.server is None:
        raise BadInputError(f"job {record.id} is neither a dev nor a serve, and has no server")
    return record
