"""Puts a report's totals into the sentences and the tables that its text and its page share."""

from collections.abc import Iterator, Sequence

from dunscaith.cli.text import clip, percent
from dunscaith.query.report import FIRST_WAIT, JobReport, Report, Times
from dunscaith.spec.duration import span
from dunscaith.spec.words import Cause

NODES_SHOWN = 10
USES = {
    "kept_steps": "steps that were kept",
    "redone_steps": "steps that were lost",
    "start_up": "starting up",
    "saving": "saving",
    "evaluation": "evaluating",
    "noticing": "noticing a fault",
    "queue": "waiting to run",
    "unseen": "jobs that showed no steps",
}
WAITS = {FIRST_WAIT: "for the first start", Cause.HELD: "while held"}


def own_jobs(report: Report) -> list[JobReport]:
    """List the jobs that are shown by themselves, and not as part of a sweep, newest first."""
    sweeps = {each.id for each in report.sweeps}
    jobs = (job for job in report.jobs if job.sweep not in sweeps)
    return sorted(jobs, key=lambda job: job.id, reverse=True)


def kept_share(times: Times) -> str:
    """Return the share of kept steps, among the jobs that have steps if there are several."""
    split = times.split_seconds
    return percent(split.kept_steps, times.wall_seconds - split.unseen) if split.has_steps else "-"


def sentences(total: Times) -> Iterator[str]:
    if total.gpu_hours:
        idle = (
            ""
            if total.idle_gpu_hours is None
            else f", and were seen to leave {total.idle_gpu_hours:,.1f} of them idle"
        )
        yield f"The jobs held {total.gpu_hours:,.1f} GPU-hours{idle}."
    if (between := total.seconds_between_failures) is not None:
        yield f"There was one fault for every {span(between)} of running, {total.failures} in all."


def tables(report: Report) -> Iterator[list[Sequence[str]]]:
    """Return each table that has a row, with its header first."""
    total = report.total

    def timed(title: str, rows: list[tuple[str, float]]) -> list[Sequence[str]]:
        cells = ((name, span(s), percent(s, total.wall_seconds)) for name, s in rows if s >= 0.5)
        return [(title, "Time", "% of elapsed"), *cells]

    uses = [(USES[key], seconds) for key, seconds in total.split_seconds]
    waits = [(WAITS.get(c, f"after {c}"), seconds) for c, seconds in total.lost_seconds.items()]
    nodes = [(clip(each.node, 30), str(each.broken)) for each in report.nodes if each.broken]
    found = [timed("Time spent on", uses), timed("Waiting", waits)]
    found.append([("Nodes that fail most", "Times lost or broken"), *nodes[:NODES_SHOWN]])
    return (table for table in found if table[1:])
