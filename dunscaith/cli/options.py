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
# A path is declared only for shell completion. The code that reads it reports what is wrong.
FILE = click.Path(readable=False, allow_dash=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
secret_option = click.option(
    "--secret",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A secret variable. NAME alone takes it from your environment, out of sight of ps.",
)
retry_option = click.option(
    "--retry",
    metavar="CAUSE[,CAUSE][:BUDGET]",
    multiple=True,
    help="Run it again after these causes, 10 times by default.",
)
secrets_file_option = click.option("--secrets-file", type=FILE, help="A dotenv file of secrets.")


def complete_job(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    from dunscaith.api import open_root
    from dunscaith.records.summary import read_summary

    names = []
    with suppress(DunscaithError, OSError):
        root = open_root(next(iter(ctx.meta.get(_ROOTS, [])), None), "").root
        for job_id in islice(root.job_ids(), COMPLETED_JOBS):
            summary = read_summary(f"{root.paths.jobs}/{job_id}")
            names += [summary.name, job_id] if summary else [job_id]
    # The shell takes a completion as it is, so only what needs no quotes is offered.
    return [w for w in dict.fromkeys(names) if w.startswith(start) and re.fullmatch(r"[\w.-]+", w)]


job_argument = click.argument("job", shell_complete=complete_job)
jobs_argument = click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=complete_job)


def duration(_: click.Context, __: click.Parameter, value: str | None) -> timedelta | None:
    """Parse a duration as a job file writes it, or in whole days."""
    from dunscaith.spec.duration import parse_duration

    if value is None:
        return None
    try:
        return parse_duration(re.sub(r"^([0-9]{1,5})d", lambda d: f"{int(d[1]) * 24}h", value))
    except ValueError:
        raise click.BadParameter('write a duration such as "30s", "90m", "12h" or "7d"') from None


def selection_options(command: F) -> F:
    """Add an option for each field of a Selection."""

    def such_as(example: str) -> dict[str, Any]:
        return {"multiple": True, "help": f"Such as {example}. Repeat it for several."}

    states, causes = (
        click.Choice([*map(str, choices)])
        for choices in ([*State, "damaged", "newer"], [*Cause, "none"])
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
    numbers = [number.strip() for value in values for number in value.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
        raise click.BadParameter("give a rule's position, counted from 0")
    return [int(number) for number in numbers]


def acceptance_options(command: F) -> F:
    for grade, about in (
        ("unverified", "Accept that rule N's cause may go unseen."),
        ("unenforced", "Accept that rule N cannot be kept as written."),
    ):
        terms: dict[str, Any] = {"metavar": "N", "multiple": True, "callback": _positions}
        command = click.option(f"--accept-{grade}", grade, help=about, **terms)(command)
    return command


def root() -> str | None:
    """Return the --root that was given, if any. More than one is an error."""
    given: list[str] = click.get_current_context().meta.get(_ROOTS, [])
    if len(set(given)) > 1:
        raise BadInputError("only list and report take several roots; give --root once")
    return next(iter(given), None)


def host() -> "Host":
    """Open the record root for reading."""
    from dunscaith.api import open_root

    return open_root(root(), click.get_current_context().info_name or "")


def service(found: "Host", reference: str) -> "Service | None":
    """Find the service with this name or id. A root with no services skips the slow import."""
    if not found.root.paths.services.exists():
        return None
    from dunscaith.groups.service.record import find_service

    return find_service(found.root, reference)


def existing_host() -> "Host":
    """Open the record root, and refuse a --root that does not exist rather than show it empty."""
    found = host()
    if root() and not found.root.paths.directory.exists():
        raise BadInputError(f"there is no record root {found.root.paths.directory}")
    return found


def host_with_root() -> "Host":
    """Open the record root for a command that acts on whatever jobs it finds.

    Jobs go on while their root is unmounted, so a missing root must not pass for success.
    """
    found = host()
    if not found.root.exists:
        raise BadInputError(
            f"there is no record root {found.root.paths.directory}, so nothing was done; "
            "if you have submitted jobs, check the path and that its file system is mounted"
        )
    return found


def hosts() -> tuple[list["Host"], list[str]]:
    """Open each --root that can be read. Also return the errors of the other roots."""
    from dunscaith.api import open_root

    given: list[str] = click.get_current_context().meta.get(_ROOTS, [])
    if len(given) < 2:
        return [existing_host()], []
    found, errors = {}, []
    for directory in given:
        try:
            each = open_root(directory, "")
        except (DunscaithError, OSError) as error:
            errors.append(str(error))
            continue
        if each.root.exists:
            found[each.root.paths.directory.resolve()] = each
        else:
            errors.append(f"{directory} is not a record root")
    return list(found.values()), errors
