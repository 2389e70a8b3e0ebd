"""Lays a report out as HTML. Whatever a user wrote goes through `_text`."""

import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

from dunscaith.cli import figures
from dunscaith.cli import usage as words
from dunscaith.cli.page.plot import plots
from dunscaith.cli.page.timeline import Timeline, legend
from dunscaith.cli.results import brief
from dunscaith.cli.text import safe
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.policy.usage import Usage
from dunscaith.query.listing import format_counts
from dunscaith.query.report import Attention, JobReport, Report
from dunscaith.query.results import tabulate
from dunscaith.query.sweep import SweepStatus
from dunscaith.spec.duration import span
from dunscaith.spec.words import State

MEMBERS_DRAWN = 100


def page(report: Report) -> str:
    jobs, needy = figures.own_jobs(report), len(report.attention)
    count = len(jobs) + len(report.sweeps)
    title = (
        f"{needy} of {count} {'job' if count == 1 else 'jobs'} {'needs' if needy == 1 else 'need'}"
    )
    tables = "".join(f"<div>{_table(head, rows)}</div>" for head, *rows in figures.tables(report))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>dunscaith report</title>
<style>{Path(__file__).with_name("style.css").read_text()}</style>
<h1>{title if needy else "No job needs"} you</h1>
<p class="dim">{" ".join(figures.sentences(report.total))} As of {report.at:%b %d, %R} UTC.</p>
{"".join(map(_trouble, report.attention))}
<h2>Jobs</h2>
<p>{legend(report.jobs)}</p>
{"".join(map(_job, jobs))}
{"".join(_sweep(each, report) for each in report.sweeps)}
<h2>Totals</h2>
<div class="tables">{tables}</div>
</html>
"""


def _text(text: str) -> str:
    return escape(safe(text))


def _trouble(each: Attention) -> str:
    cause = "" if each.cause in (NO_CAUSE, each.state) else f" ({each.cause})"
    return f"""<div class="trouble">
<b><bdi>{_text(each.name)}</bdi></b> {each.state}{cause} <small>{each.id}</small>
<pre>{_text(each.problem)}</pre>{_link(each.log)}</div>
"""


def _link(log: str | None) -> str:
    if not log:
        return ""
    return f'<p>Log: <a href="file://{quote(os.fsencode(log))}">{_text(Path(log).name)}</a></p>'


def _job(job: JobReport) -> str:
    facts = [("Elapsed", span(job.wall_seconds))]
    if job.split_seconds.has_steps:
        facts.append(("Time in kept steps", figures.kept_share(job)))
    facts += _usage(job.usage)
    if job.gpu_hours:
        facts.append(("GPU-hours", f"{job.gpu_hours:,.1f}"))
    return f"""<div class="job">
<div><b><bdi>{_text(job.name)}</bdi></b>{job.state}<small>{job.id}</small></div>
<div>{Timeline(job).html()}</div>
<dl>{"".join(f"<dt>{name}<dd>{value}" for name, value in facts)}</dl>{_fit(job.fit)}</div>
"""


def _usage(usage: Usage | None) -> list[tuple[str, str]]:
    cells = zip(words.COLUMNS, words.cells(usage), strict=True) if usage else ()
    return [(name, cell) for name, cell in cells if cell != "-"]


def _fit(flags: str | None) -> str:
    return f'<p class="fit">{words.FIT}: <code>{_text(flags)}</code></p>' if flags else ""


def _sweep(sweep: SweepStatus, report: Report) -> str:
    table = tabulate(sweep.jobs)
    rows = [table.row(member) for member in sweep.jobs]
    cells = ([*map(brief, row.values())] for row in rows)
    members = [each for each in report.jobs if each.sweep == sweep.id]
    drawn = sorted(members, key=lambda job: (job.state is State.SUCCEEDED, job.id))[:MEMBERS_DRAWN]
    more = len(members) - len(drawn)
    failures = (
        f'<div class="trouble">{each.count} of them: {each.cause}'
        f"<pre>{_text(each.error)}</pre>{_link(each.log)}</div>"
        for each in sweep.failures
    )
    used = "".join(f". {name}: {cell}" for name, cell in _usage(sweep.usage))
    return f"""<details{"" if sweep.state is State.SUCCEEDED else " open"}>
<summary><b>Sweep <bdi>{_text(sweep.name)}</bdi></b> {format_counts(sweep.counts)}{used}
<small>{sweep.id}</small></summary>
{"".join(failures)}
<div class="plots">{"".join(plots(table, rows))}</div>
<div class="results">{_table(table.columns, cells)}</div>
<details><summary>Each member's attempts{f", but for {more} more" if more else ""}</summary>
{"".join(map(_job, drawn))}</details>
</details>{_fit(sweep.fit)}
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join("<tr>" + "".join(f"<td>{_text(cell)}" for cell in row) for row in rows)
    return f"<table><tr>{''.join(f'<th>{_text(cell)}' for cell in header)}\n{body}</table>"
