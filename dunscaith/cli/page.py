"""Renders a report as one HTML page, which needs no other file and runs no script."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from html import escape

from dunscaith.cli.plot import plots
from dunscaith.cli.results import brief
from dunscaith.cli.text import percent, safe, span
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.query.listing import format_counts
from dunscaith.query.report import JobReport, Report, Span, Times
from dunscaith.query.results import tabulate
from dunscaith.query.sweep import SweepStatus

COLOURS = {
    NO_CAUSE: "#2e9e6b",
    "preempted": "#e69f00",
    "node-lost": "#c0392b",
    "out-of-memory": "#8e5bb5",
    "time-limit": "#3f8fd2",
    "non-zero-exit": "#e07aa8",
    "launch-failed": "#8c6239",
}
OTHER_COLOUR = "#7f8c8d"
KEPT = "Kept is the share of the wall time in steps that were not lost."
USES = {
    "kept_steps": "kept steps",
    "redone_steps": "redone steps",
    "start_up": "start-up",
    "saving": "saving",
    "evaluation": "evaluation",
    "noticing": "noticing a fault",
    "queue": "the queue",
    "unseen": "jobs with no steps seen",
}
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; margin: 0; } h2 { font-size: 1rem; margin: 1.4rem 0 .3rem; }
small, th, p { color: GrayText; font-weight: normal; } p { margin: .3rem 0; }
table { border-collapse: collapse; width: 100%; }
td, th { padding: .25rem .5rem; text-align: right; white-space: nowrap; }
td { border-top: 1px solid #8884; font-variant-numeric: tabular-nums; }
tr > :first-child { text-align: left; padding-left: 0; white-space: normal; }
.jobs { overflow-x: auto; }
.jobs tr > :nth-child(2) { width: 46%; min-width: 10rem; text-align: left; }
.jobs bdi { display: block; overflow-wrap: anywhere; } .jobs small { white-space: nowrap; }
.pair { display: flex; flex-wrap: wrap; gap: 0 3rem; } .pair > div { flex: 1 1 18rem; }
.track { position: relative; height: 1.2rem; background: #8883; }
.track i { position: absolute; height: 100%; min-width: 3px; box-shadow: 1px 0 Canvas; }
.key { white-space: nowrap; margin-right: 1rem; }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em; }
.results { overflow: auto; max-height: 30rem; }
.results tr > :nth-child(2) { font-size: .8em; }
svg { width: 20rem; font-size: 11px; fill: CanvasText; margin-right: 1rem; }
svg path { fill: none; stroke: #8888; } svg circle { fill: #3f8fd2; opacity: .7; }
"""


def page(report: Report) -> str:
    total = report.total
    jobs = sorted(report.jobs, key=lambda job: job.id, reverse=True)
    causes = sorted({each.cause for job in jobs for each in job.spans})
    lost = [(c, span(s), percent(s, total.wall_seconds)) for c, s in total.lost_seconds.items()]
    nodes = [(_text(n.node), str(n.broken), str(n.failed_first), str(n.jobs)) for n in report.nodes]
    between = total.seconds_between_failures
    share = f"running for {percent(total.running_seconds, total.wall_seconds)}"
    if total.split_seconds.has_steps:
        share = f"in kept steps for {kept_share(total)}"
    header = ("Job", "Attempts, by how they ended", "State", "Wall", "Kept", "GPU-hours")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>dunscaith report</title>
<style>{STYLE}</style>
<h1>{len(jobs)} job{"" if len(jobs) == 1 else "s"}, {share} of {span(total.wall_seconds)}</h1>
<p>{total.gpu_hours:,.1f} GPU-hours. Failures: {total.failures}\
{"" if between is None else f", one in {span(between)} of running"}.
As of {report.at:%F %R} UTC.</p>
<p>Running time includes start-up and lost steps. {KEPT}</p>
{"".join(map(_sweep, report.sweeps))}<h2>Jobs</h2>
<p>{" ".join(map(_legend, causes))}
<span class="key"><i style="background:#8883"></i>waiting</span></p>
<div class="jobs">{_table(header, map(_job, jobs))}</div>
<div class="pair">
<div><h2>Where the time went</h2>{_table(("To", "Time", "Share"), uses(total))}</div>
<div><h2>Waiting</h2>{_table(("After", "Time", "Share"), lost)}</div>
<div><h2>Nodes that fail most</h2>\
{_table(("Node", "Lost or unhealthy", "Failed first", "Jobs"), nodes[:20])}</div>
</div>
</html>
"""


def kept_share(times: Times) -> str:
    """Return the share of kept steps, among the jobs that have steps if there are several."""
    split = times.split_seconds
    return percent(split.kept_steps, times.wall_seconds - split.unseen) if split.has_steps else "-"


def uses(times: Times) -> list[tuple[str, str, str]]:
    """Return a row for each use of the wall time."""
    used = ((USES[key], seconds) for key, seconds in times.split_seconds if seconds)
    return [(name, span(each), percent(each, times.wall_seconds)) for name, each in used]


def _text(text: str) -> str:
    return escape(safe(text))


def _colour(cause: str) -> str:
    return COLOURS.get(cause, OTHER_COLOUR)


def _legend(cause: str) -> str:
    name = "succeeded or running" if cause == NO_CAUSE else cause
    return f'<span class="key"><i style="background:{_colour(cause)}"></i>{name}</span>'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f"<table><tr>{''.join(f'<th>{cell}' for cell in header)}\n{body}</table>"


def _sweep(sweep: SweepStatus) -> str:
    table = tabulate(sweep.jobs)
    rows = [table.row(member) for member in sweep.jobs]
    cells = ([_text(brief(value)) for value in row.values()] for row in rows)
    return f"""<h2>Sweep <bdi>{_text(sweep.name)}</bdi> <small>{sweep.id}</small></h2>
<p>{format_counts(sweep.counts)}</p>
<div>{"".join(plots(table, rows))}</div>
<div class="results">{_table([*map(_text, table.columns)], cells)}</div>
"""


def _job(job: JobReport) -> Sequence[str]:
    ends = [(each.ended - job.opened).total_seconds() for each in job.spans]
    length = max(job.wall_seconds, *ends, 0.001)
    bars = "".join(_bar(each, job.opened, length) for each in job.spans)
    return (
        f"<bdi>{_text(job.name)}</bdi><small>{job.id}</small>",
        f'<div class="track">{bars}</div>',
        job.state,
        span(job.wall_seconds),
        kept_share(job),
        f"{job.gpu_hours:,.1f}",
    )


def _bar(each: Span, opened: datetime, length: float) -> str:
    left, seconds = (
        (each.started - opened).total_seconds(),
        (each.ended - each.started).total_seconds(),
    )
    cause = "" if each.cause == NO_CAUSE else f"{each.cause}: "
    title = _text(f"Attempt {each.number}, {span(seconds)}: {cause}{each.detail}")
    style = (
        f"left:{left / length:.2%};width:{seconds / length:.2%};background:{_colour(each.cause)}"
    )
    return f'<i role="img" title="{title}" style="{style}"></i>'
