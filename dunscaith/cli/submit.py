"""dunscaith submit"""

import re
from collections.abc import Iterator

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER
from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.engine.draft import Draft
from dunscaith.errors import DunscaithError
from dunscaith.policy.grade import Grading


def _positions(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[int]:
    words = [word.strip() for value in values for word in value.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise click.BadParameter("give a rule's position, counted from 0")
    return [int(word) for word in words]


@click.command()
@click.argument("file", type=options.FILE)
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
@click.option(
    "--adapter",
    default=DEFAULT_ADAPTER,
    show_default=True,
    help="slurm, or local for this machine.",
)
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
    job, root = api.load(file), options.root()
    if dry_run:
        drafted = api.draft(job, root=root, key=key, adapter=adapter, warn=_warn)
        _show_draft(drafted, as_json)
        drafted.approve(unenforced, unverified)
        return 0
    try:
        status = api.submit(
            job,
            root=root,
            key=key,
            again=again,
            accept_unenforced=unenforced,
            accept_unverified=unverified,
            adapter=adapter,
            warn=_warn,
        )
    except DunscaithError as error:
        if error.job_id and not as_json:
            show(error.job_id)
        raise
    try:
        if not as_json:
            show(status.id)
        elif not (wait or follow):
            show_json(status.model_dump(mode="json"))
    except OSError:
        tell(f"job {status.id} is {status.state}; do not submit it again")
        raise
    if wait or follow:
        from dunscaith.cli.wait import see_out

        return see_out(status.id, None, as_json, follow)
    return 0


def _warn(warning: str) -> None:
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
