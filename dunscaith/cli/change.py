"""dunscaith update and resubmit"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.actions import tell_outcome
from dunscaith.cli.several import Chosen, act_on, choose
from dunscaith.cli.text import show_json, tell
from dunscaith.records.lookup import replacements
from dunscaith.spec.reading.env_file import read_dotenv
from dunscaith.spec.reading.layers import assignment, axis, setting, variable
from dunscaith.spec.words import State


def change_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that update and resubmit share, and pass them on as `change`."""

    @options.retry_option
    @options.change_options
    @options.acceptance_options
    @options.json_option
    @options.root_option
    @wraps(command)
    def with_change(
        retry: tuple[str, ...],
        env: tuple[str, ...],
        sets: tuple[str, ...],
        secret: tuple[str, ...],
        secrets_file: str | None,
        unenforced: list[int],
        unverified: list[int],
        **own: Any,
    ) -> int:
        secrets = read_dotenv("secrets file", secrets_file) if secrets_file else {}
        secrets.update(assignment("--secret", each) for each in secret)
        change = {
            "overrides": [*(variable("--env", ["env"], each) for each in env), *map(setting, sets)],
            "root": options.root(),
            "secrets": secrets,
            "retry": retry,
            "accept_unenforced": unenforced,
            "accept_unverified": unverified,
        }
        return command(change=change, **own)

    return with_change


@click.command()
@options.job_argument
@click.option("--now", is_flag=True, help="Have the workers save, and start it at once.")
@change_options
def update(job: str, now: bool, change: dict[str, Any], as_json: bool) -> int:
    """Change an unfinished job or sweep, from its next attempt.

    \b
    Example: dunscaith update llama --set extensions.slurm.memory=64G --now
    """
    status = tell_outcome(api.update(job, now=now, **change))
    if as_json:
        show_json(status.model_dump(mode="json"))
    return 0


@click.command()
@options.jobs_argument
@click.option("--failed", is_flag=True, help="Of a sweep, only the members that did not succeed.")
@click.option(
    "--sweep", "axes", metavar="NAME=A,B", multiple=True, help="Add these points to a sweep."
)
@click.option(
    "--from-file/--ignore-file",
    default=None,
    help="Take what has been edited in the job's file, or run the job as it was.",
)
@options.selection_options
@change_options
def resubmit(
    jobs: tuple[str, ...],
    failed: bool,
    from_file: bool | None,
    axes: tuple[str, ...],
    change: dict[str, Any],
    as_json: bool,
    **filters: Any,
) -> int:
    """Run a finished job or sweep again, with fresh budgets.

    Selectors leave out what has succeeded or was cancelled, unless --state names that state,
    and a job that has since been submitted afresh.

    \b
    Example: dunscaith resubmit llama --set timeLimit=12h
    Example: dunscaith resubmit llama --from-file
    Example: dunscaith resubmit --cause node-lost --since 1d
    Example: dunscaith resubmit lr-search --sweep lr=3e-3
    """
    if axes and not jobs:
        raise click.UsageError("with --sweep, name the sweep")
    change["overrides"] += map(axis, axes)
    change["from_file"] = from_file
    wanted = {State.FAILED, State.ESCALATED, *filters["states"]}
    chosen = choose(jobs, filters, lambda state: state.finished and state in wanted)
    if not jobs:
        chosen, failed = _without_replaced(chosen), failed or State.SUCCEEDED not in wanted
    return act_on(
        chosen, lambda job: tell_outcome(api.resubmit(job, failed=failed, **change)), as_json
    )


def _without_replaced(chosen: Chosen) -> Chosen:
    """Drop the jobs that have since been submitted afresh, so that no training runs twice."""
    newer = replacements(options.host().root, chosen.ids)
    for old, new in sorted(newer.items()):
        tell(f"{old} is left out: job {new} has taken its place; give its id to run it too")
    return replace(chosen, ids=[each for each in chosen.ids if each not in newer])
