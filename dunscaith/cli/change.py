"""dunscaith update and resubmit"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.actions import show_outcome
from dunscaith.engine.describe import JobStatus
from dunscaith.spec.env_file import read_dotenv
from dunscaith.spec.layers import assignment, setting, variable


def change_options(word: Callable[..., JobStatus]) -> Callable[..., None]:
    """Gives the command the arguments that the API's two functions share."""

    @options.job_argument
    @options.change_options
    @options.acceptance_options
    @options.json_option
    @options.root_option
    @wraps(word)
    def command(
        as_json: bool,
        env: tuple[str, ...],
        sets: tuple[str, ...],
        secret: tuple[str, ...],
        secrets_file: str | None,
        unenforced: list[int],
        unverified: list[int],
        **own: Any,
    ) -> None:
        secrets = read_dotenv("secrets file", secrets_file) if secrets_file else {}
        secrets.update(assignment("--secret", each) for each in secret)
        status = word(
            overrides=[*(variable("--env", ["env"], each) for each in env), *map(setting, sets)],
            root=options.root(),
            secrets=secrets,
            accept_unenforced=unenforced,
            accept_unverified=unverified,
            **own,
        )
        show_outcome(status, as_json)

    return command


@click.command()
@click.option("--now", is_flag=True, help="Have the workers save, and start it at once.")
@change_options
def update(**terms: Any) -> JobStatus:
    """Change an unfinished job or sweep, from its next attempt.

    \b
    Example: dunscaith update llama --set extensions.slurm.memory=64G --now
    """
    return api.update(**terms)


@click.command()
@click.option("--failed", is_flag=True, help="Of a sweep, only the members that did not succeed.")
@change_options
def resubmit(**terms: Any) -> JobStatus:
    """Run a finished job or sweep again, with fresh budgets.

    \b
    Example: dunscaith resubmit llama --set timeLimit=12h
    """
    return api.resubmit(**terms)
