"""dunscaith report"""

from collections import deque
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import click

from dunscaith.cli import options
from dunscaith.cli.page import KEPT, kept_share, page, uses
from dunscaith.cli.prometheus import metrics
from dunscaith.cli.text import clip, percent, show, show_json, span, table, tell
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.query import report as reporting
from dunscaith.query.listing import Selection, list_jobs
from dunscaith.query.status import present
from dunscaith.query.sweep import SweepStatus, status_of
from dunscaith.records.lookup import find_job, read_jobs
from dunscaith.records.record import Record

NODES_SHOWN = 10


@click.command()
@options.jobs_argument
@options.selection_options
@click.option("--prometheus", is_flag=True, help="Print metrics for the textfile collector.")
@click.option("--html", type=options.FILE, help="Write a page.")
@options.json_option
@options.root_option
def report(
    jobs: tuple[str, ...], prometheus: bool, html: str | None, as_json: bool, **filters: Any
) -> int:
    """Show where jobs' time went, and which nodes fail. --root can be repeated.

    \b
    Example: dunscaith report --since 7d --html week.html
    """
    if prometheus and as_json:
        raise BadInputError("give --prometheus or --json, not both")
    hosts, errors = ([options.host()], []) if jobs else options.hosts()
    named = {find_job(hosts[0].root, job).id for job in jobs}
    selection, sweeps = Selection(**filters), list[SweepStatus]()
    records = (each for host in hosts for each in _read(host, selection, named, sweeps, errors))
    found = reporting.report(records, datetime.now(UTC), errors)
    found = found.model_copy(update={"sweeps": tuple(sweeps)})
    if html:
        with click.open_file(html, "wb") as file:
            file.write(page(found).encode(errors="backslashreplace"))
    if as_json:
        show_json(found.model_dump(mode="json"))
    elif prometheus:
        click.echo(metrics(found, len(errors)).encode(errors="backslashreplace"), nl=False)
    elif not html:
        show(*_render(found))
    tell(*errors)
    return int(bool(errors) and not prometheus)  # for Prometheus, errors are a metric


def _read(
    host: Host,
    selection: Selection,
    named: set[str],
    sweeps: list[SweepStatus],
    errors: list[str],
) -> Iterator[Record]:
    """Yield the selected jobs: the finished ones lazily, then the rest after one queue query.

    A sweep is added to `sweeps`, and its members are yielded in its place.
    """
    unfinished, seen = [], set[str]()
    listed = (row.id for row in list_jobs([host], selection) if row.id in (named or {row.id}))
    # A member has no row of its own.
    records = read_jobs(host.root, sorted(named, reverse=True))[0]
    ids = deque(chain(listed, (each.id for each in records if each.job.member)))
    while ids:
        job_id = ids.popleft()
        records, damaged = read_jobs(host.root, {job_id} - seen)
        seen.add(job_id)
        errors += map(str, damaged.values())
        for record in records:
            if record.job.sweep and isinstance(sweep := status_of(host, record), SweepStatus):
                sweeps.append(sweep)
                ids += (member.id for member in sweep.jobs if member.id)
            elif record.state.finished:
                yield record
            else:
                unfinished.append(record)
    present(host, unfinished)
    yield from unfinished


def _render(found: reporting.Report) -> Iterator[str]:
    total, between = found.total, found.total.seconds_between_failures
    header = ("Id", "Name", "Wall", "Running", "Kept", "GPU-h", "Fails", "Every")
    jobs = sorted(found.jobs, key=lambda job: job.id, reverse=True)
    rows = [(job.id[:14], clip(job.name, 15), *_cells(job)) for job in jobs]
    yield from table([header, *rows, ("Total", "", *_cells(total))])
    yield ""
    yield KEPT
    if between is not None:
        yield "Every is the running time between failures."
    yield from ("", *table([("Went to", "Time", "Share"), *uses(total)])) if jobs else ()
    if total.lost_seconds:
        lost = [(c, span(s), percent(s, total.wall_seconds)) for c, s in total.lost_seconds.items()]
        yield from ("", *table([("Waited after", "Time", "Share"), *lost]))
    if nodes := found.nodes[:NODES_SHOWN]:
        cells = [(clip(n.node, 30), str(n.broken), str(n.failed_first), str(n.jobs)) for n in nodes]
        yield from ("", *table([("Node", "Lost or unhealthy", "Failed first", "Jobs"), *cells]))


def _cells(times: reporting.Times) -> Sequence[str]:
    between = times.seconds_between_failures
    return (
        span(times.wall_seconds),
        span(times.running_seconds),
        kept_share(times),
        f"{times.gpu_hours:.1f}",
        str(times.failures),
        "-" if between is None else span(between),
    )
