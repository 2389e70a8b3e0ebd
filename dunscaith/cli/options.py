"""The options that the commands share."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.spec.words import Cause, State

if TYPE_CHECKING:
    from dunscaith.engine.host import Host
    from dunscaith.groups.service.record import Service

F = TypeVar("F", bound=Callable[..., object])

_ROOTS = "dunscaith.roots"
COMPLETED_JOBS = 200


def _remember_roots(ctx: click.Context, _: click.Parameter, values: tuple[str, ...]) -> None:
    ctx.meta.setdefault(_ROOTS, []).extend(values)


root_option = click.option(
    "--root",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False),
    multiple=True,
    expose_value=False,
    callback=_remember_roots,
    help="The record root, in place of $DUNSCAITH_ROOT.",
)
# For completion only. The reader says what is wrong with a path.
FILE = click.Path(readable=False, allow_dash=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
secret_option = click.option(
    "--secret",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A secret variable. NAME alone takes it from your environment, out of sight of ps.",
)
secrets_file_option = click.option("--secrets-file", type=FILE, help="A dotenv file of secrets.")


def _complete_job(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    from dunscaith.api import open_root
    from dunscaith.records.summary import read_summary

    words = []
    with suppress(DunscaithError, OSError):
        root = open_root(next(iter(ctx.meta.get(_ROOTS, [])), None), "").root
        for job_id in islice(root.job_ids(), COMPLETED_JOBS):
            summary = read_summary(f"{root.paths.jobs}/{job_id}")
            words += [summary.name, job_id] if summary else [job_id]
    # The shell takes a completion as it is, so only what needs no quotes is offered.
    return [w for w in dict.fromkeys(words) if w.startswith(start) and re.fullmatch(r"[\w.-]+", w)]


job_argument = click.argument("job", shell_complete=_complete_job)
jobs_argument = click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=_complete_job)


def duration(_: click.Context, __: click.Parameter, value: str | None) -> timedelta | None:
    """As in a job file, and also whole days."""
    from dunscaith.spec.duration import parse_duration

    if value is None:
        return None
    try:
        return parse_duration(re.sub(r"^([0-9]{1,5})d", lambda d: f"{int(d[1]) * 24}h", value))
    except ValueError:
        raise click.BadParameter('write a duration such as "30s", "90m", "12h" or "7d"') from None


def selection_options(command: F) -> F:
    """The fields of a Selection."""

    def such_as(word: str) -> dict[str, Any]:
        return {"multiple": True, "help": f"Such as {word}. Repeat it for several."}

    states, causes = (
        click.Choice([*map(str, words)])
        for words in ([*State, "damaged", "newer"], [*Cause, "none"])
    )
    for option in (
        click.option("--older-than", metavar="D", callback=duration, help="Submitted before then."),
        click.option("--since", metavar="D", callback=duration, help="Submitted since, as in 7d."),
        click.option("--cause", "causes", type=causes, metavar="CAUSE", **such_as("node-lost")),
        click.option("--name", "names", multiple=True, help="A name, or a pattern like 'eval-*'."),
        click.option("--state", "states", type=states, metavar="STATE", **such_as("failed")),
    ):
        command = option(command)
    return command


def change_options(command: F) -> F:
    for option in (
        click.option("--set", "sets", metavar="PATH=VALUE", multiple=True, help="Outranks all."),
        secrets_file_option,
        secret_option,
        click.option("--env", metavar="NAME=VALUE", multiple=True, help="Laid over the file's."),
    ):
        command = option(command)
    return command


def _positions(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[int]:
    words = [word.strip() for value in values for word in value.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise click.BadParameter("give a rule's position, counted from 0")
    return [int(word) for word in words]


def acceptance_options(command: F) -> F:
    for grade, about in (
        ("unverified", "Accept that rule N's cause may go unseen."),
        ("unenforced", "Accept that rule N cannot be kept as written."),
    ):
        terms: dict[str, Any] = {"metavar": "N", "multiple": True, "callback": _positions}
        command = click.option(f"--accept-{grade}", grade, help=about, **terms)(command)
    return command


def root() -> str | None:
    given: list[str] = click.get_current_context().meta.get(_ROOTS, [])
    if len(set(given)) > 1:
        raise BadInputError("only list and report take several roots; give --root once")
    return next(iter(given), None)


def host() -> "Host":
    """Its root is open for reading only."""
    from dunscaith.api import open_root

    return open_root(root(), click.get_current_context().info_name or "")


def service(found: "Host", word: str) -> "Service | None":
    """A root that has no service pays nothing for them."""
    if not found.root.paths.services.exists():
        return None
    from dunscaith.groups.service.record import find_service

    return find_service(found.root, word)


def existing_host() -> "Host":
    """For a command to which a mistyped root would look like an empty one."""
    found = host()
    if root() and not found.root.paths.directory.exists():
        raise BadInputError(f"there is no record root {found.root.paths.directory}")
    return found


def host_with_root() -> "Host":
    """Return the host for a command that acts on whatever jobs it finds.

    The jobs go on while their root is away, so finding none there must not pass for success.
    """
    found = host()
    if not found.root.exists:
        raise BadInputError(
            f"there is no record root {found.root.paths.directory}, so nothing was done; "
            "if you have submitted jobs, check the path and that its file system is mounted"
        )
    return found


def hosts() -> tuple[list["Host"], list[str]]:
    """One for each root that can be read, and what is wrong with the others."""
    from dunscaith.api import open_root

    given: list[str] = click.get_current_context().meta.get(_ROOTS, [])
    if len(given) < 2:
        return [existing_host()], []
    found, troubles = {}, []
    for directory in given:
        try:
            each = open_root(directory, "")
        except (DunscaithError, OSError) as error:
            troubles.append(str(error))
            continue
        if each.root.exists:
            found[each.root.paths.directory.resolve()] = each
        else:
            troubles.append(f"{directory} is not a record root")
    return list(found.values()), troubles
