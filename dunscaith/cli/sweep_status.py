"""What `dunscaith status` shows of a sweep, below its first lines."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from dunscaith.cli.results import render_members
from dunscaith.cli.text import clip, field, quoted
from dunscaith.cli.usage import fit_lines, usage_lines
from dunscaith.query.failures import FailureGroup
from dunscaith.query.listing import format_counts
from dunscaith.query.sweep import SweepStatus

FAILURES_SHOWN = 5
SPANS_SHOWN = 10


def render_sweep(sweep: SweepStatus, every: bool) -> Iterator[str]:
    yield from field("Members", format_counts(sweep.counts))
    for pack in sweep.packs:
        where = f" on {','.join(pack.nodes)}" if pack.nodes else ""
        text = f"job {pack.scheduler_id}, for {pack.size} at a time, is {pack.state}{where}"
        yield from field("Pack", text + (f"; {pack.reason}" if pack.reason else ""))
    yield from ("", *render_members(sweep, every), "")
    yield from _failures(sweep.failures, every)
    yield from usage_lines(sweep.usage, "by one member")
    yield from field("Next", sweep.next)
    yield from fit_lines(sweep.fit)


def _failures(groups: Sequence[FailureGroup], every: bool) -> Iterator[str]:
    for group in groups if every else groups[:FAILURES_SHOWN]:
        spans = _spans(group.members)
        members = ", ".join(spans if every else spans[:SPANS_SHOWN])
        members += ", ..." if len(spans) > SPANS_SHOWN and not every else ""
        shared = ", ".join(f"{name}={clip(value, 32)}" for name, value in group.params.items())
        who = f"{group.count} members ({members})" if group.count > 1 else f"member {members}"
        yield from field("Failed", f"{who}{shared and f', all with {shared}'}: {group.cause}")
        yield from [quoted(group.error)] if group.error else ()
        yield from field("Log", group.log or "")
        yield ""
    if hidden := 0 if every else len(groups[FAILURES_SHOWN:]):
        yield from (f"   {hidden} more kinds of failure; --all shows them", "")


def _spans(numbers: Sequence[int]) -> list[str]:
    """Write rising numbers as squeue writes the tasks of an array, such as 3-7."""
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in spans]
