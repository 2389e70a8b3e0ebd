"""dunscaith cron"""

import sys
from datetime import timedelta

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER, find_adapter
from dunscaith.cli import options
from dunscaith.cli.text import clock, show, show_json, tell
from dunscaith.control.cron import Table
from dunscaith.control.watching import keep_connection
from dunscaith.errors import BadInputError, DunscaithError

# Half of the time for which a pass from cron counts as a watcher.
LONGEST_MINUTES = 15

ADAPTER = find_adapter(DEFAULT_ADAPTER)

table_option = click.option(
    f"--{ADAPTER.crontab}", "in_scheduler", is_flag=True, help="Use the scheduler's table."
)


@click.group()
def cron() -> None:
    """Have cron look after your jobs.

    Where cron is not allowed, Slurm's scrontab takes its place.

    \b
    Example: dunscaith cron install
    """


def _tables(in_scheduler: bool) -> list[Table]:
    """Return the tables that can be read, crontab first, or with `in_scheduler` only scrontab."""
    programs = [ADAPTER.crontab] if in_scheduler else ["crontab", ADAPTER.crontab]
    usable, errors = [], []
    for table in (Table(program, api.root_directory(options.root())) for program in programs):
        try:
            table.lines()
            usable.append(table)
        except DunscaithError as error:
            errors.append(str(error))
    if not usable:
        raise DunscaithError("\n".join(errors))
    return usable


@cron.command()
@click.option(
    "--every", metavar="D", callback=options.duration, help="Default 1m, or 5m in a scheduler."
)
@table_option
@options.root_option
def install(every: timedelta | None, in_scheduler: bool) -> None:
    """Add this root's entry, or bring it up to date.

    \b
    Example: dunscaith cron install --every 2m
    """
    if every is not None and every / timedelta(minutes=1) not in range(1, LONGEST_MINUTES + 1):
        raise BadInputError(f"--every takes whole minutes, from 1m to {LONGEST_MINUTES}m")
    (host := options.host()).root.open_to_act()
    keep_connection(host, ADAPTER)
    table, directives, minutes, python = _tables(in_scheduler)[0], [], 1, sys.executable
    if table.program == ADAPTER.crontab:
        settings = api.settings()
        directives, minutes = ADAPTER.crontab_directives(settings.section(ADAPTER.namespace)), 5
        python = settings.python or python  # this entry runs on a compute node
    table.install(every // timedelta(minutes=1) if every else minutes, python, directives)
    for other in _tables(False):
        if other != table:
            other.remove()
    tell(f"installed in {table.program}; jobs can rely on it once it has run")


@cron.command("show")
@table_option
@options.json_option
@options.root_option
def show_entry(in_scheduler: bool, as_json: bool) -> None:
    """Print this root's entry, and when it last ran.

    \b
    Example: dunscaith cron show
    """
    root = options.host().root
    entries = {table.program: table.entry() for table in _tables(in_scheduler)}
    program = next((program for program, entry in entries.items() if entry), None)
    entry, last = entries[program] if program else [], root.last_cron_pass()
    if as_json:
        show_json(
            {
                "table": program,
                "entry": entry,
                "lastPass": last and f"{last:%FT%TZ}",
                "watcher": root.has_watcher(),
            }
        )
        return
    show(*entry)
    where = f"this is in {program}" if program else "this host has no entry for the root"
    tell(f"{where}; " + (f"it last ran at {clock(last)}" if last else "it has not run yet"))


@cron.command()
@table_option
@options.root_option
def remove(in_scheduler: bool) -> None:
    """Remove this root's entry, and no other.

    \b
    Example: dunscaith cron remove
    """
    root = options.host().root
    removed = [table.program for table in _tables(in_scheduler) if table.remove()]
    tell(f"removed from {' and '.join(removed)}" if removed else "there was no entry to remove")
    if removed and root.exists:
        # Until another host's cron says otherwise, jobs need follow-up jobs again.
        root.open_to_act().forget_watchers()
        if root.markers():
            tell("run `dunscaith reconcile` once, to give the unfinished jobs follow-up jobs")
