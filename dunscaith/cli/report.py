"""dunscaith report"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import click

from dunscaith.cli import figures, options
from dunscaith.cli import usage as words
from dunscaith.cli.page.layout import page
from dunscaith.cli.prometheus import metrics
from dunscaith.cli.text import clip, show, show_json, table, tell
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.query import report as reporting
from dunscaith.query.listing import Row, Selection, list_jobs
from dunscaith.query.status import present
from dunscaith.query.sweep import SweepStatus, sweep_in_full
from dunscaith.records.lookup import find_job, read_jobs
from dunscaith.records.record import Record
from dunscaith.spec.duration import span

NOTES = (
    "Training is the % of elapsed time in steps that were kept, where steps are seen.",
    "Faults are crashes, preemptions and lost nodes. A sweep adds up its members.",
)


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
    """Show where jobs' time went, and what they used. --root can be repeated.

    \b
    Example: dunscaith report --since 7d --html week.html
    """
    if prometheus and as_json:
        raise BadInputError("give --prometheus or --json, not both")
    hosts, errors = ([options.host()], []) if jobs else options.hosts()
    named = {find_job(hosts[0].root, job).id for job in jobs}
    selection, sweeps = Selection(**filters), list[SweepStatus]()
    rows = [
        [*filter(lambda r: r.id in (named or {r.id}), list_jobs([h], selection))] for h in hosts
    ]
    reads = (_read(h, own, named, sweeps, errors) for h, own in zip(hosts, rows, strict=True))
    records, needy = chain.from_iterable(reads), (r for own in rows for r in own if r.attention)
    found = reporting.report(records, datetime.now(UTC), errors)
    found = found.model_copy(update={"sweeps": (*sweeps,), "attention": (*map(_attention, needy),)})
    if html:
        with click.open_file(html, "wb") as file:
            file.write(page(found).encode(errors="backslashreplace"))
    if html and html != "-" and sys.stderr.isatty():
        tell(f"wrote {html}")
    if as_json:
        show_json(found.model_dump(mode="json"))
    elif prometheus:
        click.echo(metrics(found, len(errors)).encode(errors="backslashreplace"), nl=False)
    elif not html:
        show(*_render(found))
    tell(*errors)
    return int(bool(errors) and not prometheus)  # for Prometheus, errors are a metric


def _attention(row: Row) -> reporting.Attention:
    return reporting.Attention(**row._asdict() | {"problem": row.problem or row.warning})


def _read(
    host: Host,
    rows: Iterable[Row],
    named: set[str],
    sweeps: list[SweepStatus],
    errors: list[str],
) -> Iterator[Record]:
    """Yield the selected jobs: the finished ones lazily, then the rest after one queue query.

    A sweep is added to `sweeps`, and its members are yielded in its place.
    """
    unfinished, seen = [], set[str]()
    listed = (row.id for row in rows)
    # A member has no row of its own.
    records = read_jobs(host.root, sorted(named, reverse=True))[0]
    ids = deque(chain(listed, (each.id for each in records if each.job.member)))
    while ids:
        job_id = ids.popleft()
        records, damaged = read_jobs(host.root, {job_id} - seen)
        seen.add(job_id)
        errors += map(str, damaged.values())
        for record in records:
            if record.job.sweep:
                sweeps.append(sweep := sweep_in_full(host, record))
                ids += (member.id for member in sweep.jobs if member.id)
            elif record.state.finished:
                yield record
            else:
                unfinished.append(record)
    present(host, unfinished)
    yield from unfinished


def _render(found: reporting.Report) -> Iterator[str]:
    """Yield the tables. A sweep has one row for all its members."""
    shown: list[reporting.JobReport | SweepStatus] = [*figures.own_jobs(found), *found.sweeps]
    shown.sort(key=lambda each: each.id, reverse=True)
    members = defaultdict[str | None, list[reporting.JobReport]](list)
    for job in found.jobs:
        members[job.sweep].append(job)
    rows, used = [], []
    for each in shown:
        times = reporting.total_times(members[each.id]) if isinstance(each, SweepStatus) else each
        rows.append((*(who := (each.id[:14], clip(each.name, 13))), *_cells(times)))
        used += [(*who, *words.cells(each.usage))] if each.usage else []
    header = ("Id", "Name", "Elapsed", "Running", "Training", "GPU-hours", "Faults")
    yield from table([header, *rows, ("Total", "", *_cells(found.total))])
    yield from ("", *NOTES, *figures.sentences(found.total))
    if used:
        yield from ("", *table([("Id", "Name", *words.COLUMNS), *used]))
    if fits := [f"  {clip(each.name, 24)}: {each.fit}" for each in shown if each.fit]:
        yield from ("", f"{words.FIT}:", *dict.fromkeys(fits))
    for each_table in figures.tables(found):
        yield from ("", *table(each_table))


def _cells(times: reporting.Times) -> Sequence[str]:
    return (
        span(times.wall_seconds),
        span(times.running_seconds),
        figures.kept_share(times),
        f"{times.gpu_hours:.1f}",
        str(times.failures),
    )
