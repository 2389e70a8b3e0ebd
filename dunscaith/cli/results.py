"""dunscaith results"""

import csv
import io
import json
from collections.abc import Iterator, Sequence

import click
from pydantic import JsonValue

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.text import clip, safe, show, show_json, table, tell
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.errors import BadInputError
from dunscaith.query.results import Table, number, tabulate
from dunscaith.query.sweep import MemberStatus, SweepStatus
from dunscaith.spec.words import State

MEMBERS_SHOWN = 20
WIDEST_CELL = 32
# A spreadsheet runs a cell that starts with one of these.
_FORMULA = ("=", "+", "-", "@")


@click.command()
@options.job_argument
@click.option("--sort", metavar="KEY", default="index", help="Lowest first; --sort=-KEY reverses.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.json_option
@options.root_option
def results(job: str, sort: str, as_csv: bool, as_json: bool) -> None:
    """Show the parameters and results of a sweep's members.

    \b
    Example: dunscaith results lr-search --sort loss
    """
    if as_csv and as_json:
        raise BadInputError("give --csv or --json, not both")
    members = api.results(job, root=options.root(), sort=sort)
    if as_json:
        show_json([each.model_dump(mode="json") for each in members])
    elif as_csv:
        click.echo(_csv(tabulate(members)).encode(errors="backslashreplace"), nl=False)
    else:
        show(*_lines(members, with_results=True))
        tell(
            *(f"member {each.index}: {each.result_error}" for each in members if each.result_error)
        )


def render_members(sweep: SweepStatus, every: bool) -> Iterator[str]:
    """Yield the table of a sweep's members. If not all fit, prefer running and troubled members."""
    routine = (State.SUCCEEDED, State.PENDING, State.CANCELLED)
    ranked = sorted(sweep.jobs, key=lambda each: (each.state in routine, each.id is None))
    shown = sorted(ranked if every else ranked[:MEMBERS_SHOWN], key=lambda each: each.index)
    yield from _lines(shown, with_results=False)
    if hidden := len(sweep.jobs) - len(shown):
        yield f"   {hidden} more; --all shows them"


def text_of(value: JsonValue) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def brief(value: JsonValue) -> str:
    return f"{value:.6g}" if isinstance(value, float) else clip(text_of(value), WIDEST_CELL) or "-"


def _lines(members: Sequence[MemberStatus], with_results: bool) -> list[str]:
    found = tabulate(members)
    own = {"index": "#", "id": "Id", "state": "State", "cause": "Cause"}
    columns = [c for c in found.columns[:-1] if with_results or c not in found.results]
    rows = (
        found.row(each) | ({"cause": None} if each.cause == NO_CAUSE else {}) for each in members
    )
    cells = [[brief(row[column]) for column in columns] for row in rows]
    return table([[own.get(column) or brief(column) for column in columns], *cells])


def _csv(found: Table) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, found.columns))
    writer.writerows(map(_cell, found.row(each).values()) for each in found.members)
    return text.getvalue()


def _cell(value: JsonValue) -> str:
    """Format a CSV cell, quoting text that a spreadsheet would run as a formula."""
    text = safe(text_of(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA) and number(text) is None else text
