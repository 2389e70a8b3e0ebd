"""dunscaith submit"""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.cli import options
from dunscaith.cli.text import safe, show, show_json, tell
from dunscaith.engine.draft import Draft, draft
from dunscaith.engine.host import Host
from dunscaith.engine.opening import holder, open_job
from dunscaith.engine.status import describe
from dunscaith.engine.submit import (
    follow_up_warning,
    make_checkpoint_directory,
    queue,
    refuse_if_paused,
)
from dunscaith.errors import BadInputError
from dunscaith.policy.grade import Grading
from dunscaith.records.record import Record
from dunscaith.spec.load import load_job


def _positions(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[int]:
    words = [word.strip() for value in values for word in value.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise click.BadParameter("give a rule's position, counted from 0")
    return [int(word) for word in words]


@click.command()
@click.argument("file")
@click.option("--dry-run", is_flag=True, help="Print the script and the rules' grades, and stop.")
@click.option("--wait", is_flag=True, help="Wait until the job has finished.")
@click.option("--follow", is_flag=True, help="Wait, and copy the job's output to stderr.")
@click.option("--key", help="Submit nothing if a job has this key, and print that job's id.")
@click.option("--again", is_flag=True, help="Take the key over from a finished job.")
@click.option(
    "--accept-unenforced",
    "unenforced",
    metavar="N",
    multiple=True,
    callback=_positions,
    help="Accept that rule N cannot be kept as written.",
)
@click.option(
    "--accept-unverified",
    "unverified",
    metavar="N",
    multiple=True,
    callback=_positions,
    help="Accept that rule N's cause may go unseen.",
)
@click.option("--adapter", default=DEFAULT_ADAPTER, show_default=True, help="The scheduler.")
@options.json_option
@options.root_option
def submit(
    file: str,
    dry_run: bool,
    wait: bool,
    follow: bool,
    key: str | None,
    again: bool,
    unenforced: list[int],
    unverified: list[int],
    adapter: str,
    as_json: bool,
) -> int:
    """Submit a job file, and print the job's id. A FILE of - is stdin.

    \b
    Example: dunscaith submit job.yaml --follow
    """
    if (key is not None and not (key and key.isprintable())) or (again and key is None):
        raise BadInputError("--key takes a word of printable text, and --again goes with it")
    settings = options.settings()
    job = load_job(file, namespaces(), settings)
    host = options.host()
    record = holder(host.root.open_to_act(), key, again)[1] if key and not dry_run else None
    if record is None:
        name = "job" if file == "-" else safe(Path(file).stem)
        drafted = draft(host, job, settings, default_name=name, key=key, adapter_name=adapter)
        tell(*(f"warning: {warning}" for warning in drafted.warnings))
        if dry_run:
            _show_draft(drafted, as_json)
        drafted.approve(unenforced, unverified)
        if dry_run:
            return 0
        refuse_if_paused(host.root)
        make_checkpoint_directory(drafted.job.checkpoint)
        record = open_job(host.root.open_to_act(), drafted, again)
    _queue(host, record, print_id=not as_json)
    if wait or follow:
        from dunscaith.cli.wait import see_out

        return see_out(host, record, None, as_json, follow)
    if as_json:
        show_json(describe(record, record.state, host.root.now()).model_dump(mode="json"))
    return 0


def _queue(host: Host, record: Record, print_id: bool) -> None:
    """The id is printed whenever the job lives on, even if its submission is in doubt."""
    try:
        if not record.state.finished:
            queue(host, record)
    finally:
        if print_id and not record.state.never_queued:
            show(record.id)
    if warning := follow_up_warning(record):
        tell(f"warning: {warning}")


def _show_draft(drafted: Draft, as_json: bool) -> None:
    if as_json:
        rules = [
            {
                "rule": each.position,
                "grade": each.grade,
                "reasons": [flaw.reason for flaw in each.flaws],
                "becomes": dict(each.becomes),
            }
            for each in drafted.gradings
        ]
        show_json({"script": drafted.script, "rules": rules})
    else:
        click.echo(drafted.script.encode(errors="surrogateescape"), nl=False)
        tell(*(line for each in drafted.gradings for line in _grading(each)))


def _grading(grading: Grading) -> Iterator[str]:
    budget = f", budget {grading.rule.budget}" if grading.rule.budget else ""
    yield f"rule {grading.position} ({grading.rule.action}{budget}): {grading.grade}"
    yield from (f"  {cause} -> {becomes}" for cause, becomes in grading.becomes)
    yield from (f"  {flaw.grade}: {flaw.reason}" for flaw in grading.flaws)
