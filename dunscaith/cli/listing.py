"""dunscaith list"""

import json
import pwd
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import click

from dunscaith.cli import options
from dunscaith.cli.text import WIDTH, clip, clock, fit, paint, show, step_of, tell
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.query.listing import Row, Selection, format_counts, list_jobs
from dunscaith.records.summary import DAMAGED, NEWER, UNREADABLE
from dunscaith.spec.duration import span

BATCH = 200
AGE_WIDTH = 6
SHORTEST_WATCH_INTERVAL = timedelta(seconds=2)
LEGEND = "! needs you. `status JOB` says more. To clear a failure, resubmit or cancel it."
COLOURS = {
    "running": "green",
    "held": "yellow",
    "failed": "red",
    "escalated": "red",
    DAMAGED: "red",
    NEWER: "yellow",
}


@click.command("list")
@options.selection_options
@click.option("--watch", is_flag=True, help="Keep the first screen up to date.")
@click.option("--every", metavar="D", default="10s", callback=options.duration, help="For --watch.")
@options.json_option
@options.root_option
def list_command(watch: bool, every: timedelta, as_json: bool, **filters: Any) -> int:
    """List jobs, with those that need a person first.

    Then come the unfinished, and the rest. --root can be repeated.

    \b
    Example: dunscaith list --state escalated --since 7d
    """
    if watch and as_json:
        raise BadInputError("give --watch or --json, not both")
    if every < SHORTEST_WATCH_INTERVAL:
        raise BadInputError("--every must be at least 2s, to spare the scheduler")
    (hosts, errors), selection = options.hosts(), Selection(**filters)
    if watch:
        _watch(hosts, selection, every, errors)
    noted: list[Row] = []
    rows = _noting(list_jobs(hosts, selection), noted)
    if as_json:
        _show_json(rows)
    elif not _show_table(hosts, rows):
        where = f" in {hosts[0].root.paths.directory}" if len(hosts) == 1 else ""
        tell(f"no jobs{where}" if selection == Selection() else f"no job{where} matches")
    if not as_json and selection == Selection():
        tell(*_stopped(hosts))
    if not as_json and sys.stdout.isatty() and any(row.attention for row in noted):
        tell("", LEGEND)
    tell(*errors, *_warnings([row for row in noted if row.warning]))
    return int(bool(errors) or any(row.state in UNREADABLE for row in noted))


def _noting(rows: Iterable[Row], noted: list[Row]) -> Iterator[Row]:
    """Pass the rows through, and add each row that has a warning or a mark to `noted`."""
    for row in rows:
        if row.warning or row.attention:
            noted.append(row)
        yield row


def _warnings(rows: Sequence[Row]) -> Iterator[str]:
    others = [row for row in rows if row.state not in UNREADABLE]
    yield from (f"{row.id}: {row.warning}" for row in rows if row.state in UNREADABLE)
    yield from (f"{row.id}: {row.warning}" for row in others[:3])
    if others[3:]:
        yield f"{len(others) - 3} more jobs have a warning, which --json shows"


def _stopped(hosts: Sequence[Host]) -> Iterator[str]:
    """Yield a line for each stopped service, which has no replica and so no row."""
    for root in (host.root for host in hosts if host.root.paths.services.exists()):
        from dunscaith.groups.service.record import stopped_services

        for service_id, name in stopped_services(root):
            yield f"service {service_id}, {name}, is stopped"


def _show_json(rows: Iterable[Row]) -> None:
    opening = "[\n"
    for row in rows:
        fields = row._asdict()
        fields["totalSteps"] = fields.pop("total_steps")
        if row.counts is None:
            del fields["counts"]
        sys.stdout.write(opening + json.dumps(fields))
        opening = ",\n"
    sys.stdout.write("[]\n" if opening == "[\n" else "\n]\n")


def _show_table(hosts: Sequence[Host], rows: Iterator[Row]) -> bool:
    """Print the rows, and return whether there were any.

    The columns have fixed widths, so that a line can be printed as soon as it is known.
    """
    owners = {str(host.root.paths.directory): _owner(host) for host in hosts}
    several, now, shown = len(hosts) > 1, datetime.now(UTC), False
    header = [
        _line(" ", "Id", "Owner" if several else "", "Name", "State", "Cause", "Tries", "Age")
    ]
    while batch := list(islice(rows, BATCH)):
        lines = [_row(row, owners[row.root] if several else "", now) for row in batch]
        click.echo("\n".join(header + lines).encode(errors="backslashreplace"))
        header, shown = [], True
    return shown


def _row(row: Row, owner: str, now: datetime) -> str:
    age = span((now - datetime.fromisoformat(row.created)).total_seconds()) if row.created else "-"
    age = age if len(age) <= AGE_WIDTH else age.partition("d")[0] + "d"
    cause, mark = "-" if row.cause == NO_CAUSE else row.cause, "!" if row.attention else " "
    line = _line(mark, row.id, owner, row.name, row.state, cause, str(row.attempt or "-"), age)
    if row.step is not None:
        line += f"  step {step_of(row.step, row.total_steps)}"
    elif row.counts:
        line += f"  {format_counts(row.counts)}"
    return f"{line}\n    {clip(row.problem, 2 * WIDTH - 4)}" if row.problem else line


def _line(mark: str, job_id: str, owner: str, name: str, state: str, *rest: str) -> str:
    cause, tries, age = rest
    who = f"{job_id[:17]:17} {fit(owner, 8)}" if owner else f"{job_id:26}"
    painted = paint(f"{state:9}", COLOURS.get(state))
    return f"{mark} {who} {fit(name, 14)} {painted} {cause:13} {tries:>5} {age:>{AGE_WIDTH}}"


def _owner(host: Host) -> str:
    try:
        return pwd.getpwuid(host.root.owner).pw_name
    except KeyError:
        return str(host.root.owner)


def _watch(hosts: list[Host], selection: Selection, every: timedelta, errors: list[str]) -> None:
    while True:
        width, height = shutil.get_terminal_size()
        rows = list(islice(list_jobs(hosts, selection), room := max(height - 7, 1)))
        while rows[1:] and sum(1 + bool(row.problem) for row in rows) > room:
            rows.pop()
        notes = [*errors, *_warnings([row for row in rows if row.warning])][:3]
        click.clear()
        _show_table(hosts, iter(rows))
        show("", *(fit(note, width) for note in notes), f"{clock(datetime.now(UTC))}; Ctrl-C ends")
        time.sleep(every.total_seconds())
