"""The options that the commands share."""

import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dunscaith.errors import BadInputError

if TYPE_CHECKING:
    from dunscaith.engine.host import Host
    from dunscaith.spec.settings import Settings

_ROOT = "dunscaith.root"


def _remember_root(ctx: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[_ROOT] = value


root_option = click.option(
    "--root",
    metavar="DIR",
    expose_value=False,
    callback=_remember_root,
    help="The record root, in place of $DUNSCAITH_ROOT.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def duration(_: click.Context, __: click.Parameter, value: str | None) -> timedelta | None:
    from dunscaith.spec.duration import parse_duration

    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def settings() -> "Settings":
    from dunscaith.adapter import namespaces
    from dunscaith.spec.settings import load_settings

    return load_settings(namespaces())


def root_directory() -> Path:
    given = click.get_current_context().meta.get(_ROOT)
    if given == "":
        raise BadInputError("--root is empty; give it a directory")
    state = os.environ.get("XDG_STATE_HOME", "")
    default = (Path(state) if os.path.isabs(state) else Path.home() / ".local/state") / "dunscaith"
    directory = Path(given or os.environ.get("DUNSCAITH_ROOT") or settings().root or default)
    directory = directory.expanduser().absolute()
    if not str(directory).isprintable():
        raise BadInputError(f"the path of the record root is not printable text: {directory}")
    return directory


def host() -> "Host":
    """Its root is open for reading only."""
    from dunscaith.engine.host import Host
    from dunscaith.records.root import Root

    return Host(Root(root_directory(), click.get_current_context().info_name or ""))
