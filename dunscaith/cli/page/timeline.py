"""Draws a job's attempts as bars, and above them its steps, along one axis of time."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from html import escape

from dunscaith.cli.text import safe
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.query.report import JobReport, Span
from dunscaith.query.steps import Stretch
from dunscaith.spec.duration import span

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


def legend(jobs: Iterable[JobReport]) -> str:
    spans = [each for job in jobs for each in job.spans]
    keys = {"waiting": "#8883"}
    for cause in sorted({each.cause for each in spans}):
        keys["succeeded or running" if cause == NO_CAUSE else f"ended by {cause}"] = _colour(cause)
    if any(each.steps for each in spans):
        keys |= {"steps kept": "var(--steps)", "steps lost, and so redone": "var(--bad)"}
    return " ".join(
        f'<span class="key"><i style="background:{colour}"></i>{name}</span>'
        for name, colour in keys.items()
    )


class Timeline:
    def __init__(self, job: JobReport) -> None:
        self._job, self._stretches = job, [each for ran in job.spans for each in ran.steps]
        ends = [(each.ended - job.opened).total_seconds() for each in job.spans]
        self._length = max(job.wall_seconds, *ends, 0.001)
        self._top = max((each.last for each in self._stretches), default=0) or 1

    def html(self) -> str:
        bars = "".join(map(self._bar, self._job.spans))
        axis = _axis(f"{self._job.opened:%b %d, %R} UTC", f"{span(self._length)} later")
        return f'{self._steps()}<div class="track">{bars}</div>{axis}'

    def _steps(self) -> str:
        if not self._stretches:
            return ""
        lost = sum(each.lost for each in self._stretches)
        lines = "".join(line for each in self._stretches for line in self._lines(each))
        labels = _axis(f"Steps 0 to {self._top:,}", f"{lost:,} redone" if lost else "none redone")
        return (
            f'{labels}<svg class="steps" role="img" aria-label="Steps against time">{lines}</svg>'
        )

    def _lines(self, each: Stretch) -> Iterator[str]:
        """Yield the kept steps and then the lost ones. Only both ends' times are known."""
        start, end = self._x(each.first_at), self._x(each.last_at)
        kept, count = each.last - each.lost, max(each.last - each.first, 1)
        turn = start + (end - start) * max(kept - each.first, 0) / count
        if kept >= each.first:
            yield self._line("kept", (start, each.first), (turn, kept))
        if each.lost:
            yield self._line("redone", (turn, kept), (end, each.last))

    def _line(self, kind: str, *ends: tuple[float, int]) -> str:
        places = (
            f'x{at}="{x:.2%}" y{at}="{1 - step / self._top:.2%}"'
            for at, (x, step) in enumerate(ends, 1)
        )
        return f'<line class="{kind}" {" ".join(places)}/>'

    def _bar(self, each: Span) -> str:
        seconds = (each.ended - each.started).total_seconds()
        cause = "" if each.cause == NO_CAUSE else f"{each.cause}: "
        title = escape(safe(f"Attempt {each.number}, {span(seconds)}: {cause}{each.detail}"))
        place = f"left:{self._x(each.started):.2%};width:{seconds / self._length:.2%}"
        return (
            f'<i role="img" title="{title}" style="{place};background:{_colour(each.cause)}"></i>'
        )

    def _x(self, moment: datetime) -> float:
        return min(max((moment - self._job.opened).total_seconds() / self._length, 0), 1)


def _axis(left: str, right: str) -> str:
    return f'<div class="axis"><span>{left}</span><span>{right}</span></div>'


def _colour(cause: str) -> str:
    return COLOURS.get(cause, OTHER_COLOUR)
