"""dunscaith reconcile"""

from collections.abc import Iterator

import click

from dunscaith.cli import options
from dunscaith.cli.events import sentence
from dunscaith.cli.text import show, show_json, tell
from dunscaith.control.watching import count_as_watcher
from dunscaith.engine.reconcile import Result
from dunscaith.engine.reconcile_root import reconcile_root
from dunscaith.errors import DunscaithError, OtherClusterError
from dunscaith.groups.related import reconcile_unblocked


@click.command()
@click.option("--cron", is_flag=True, help="Let jobs rely on cron for the next 30 minutes.")
@options.json_option
@options.root_option
def reconcile(cron: bool, as_json: bool) -> int:
    """Check each unfinished job once, and apply its rules.

    It is silent when nothing happened.

    \b
    Example: dunscaith reconcile
    """
    host = options.host() if cron else options.existing_host()
    root = host.root.open_to_act()
    results = reconcile_root(host)
    if cron:
        count_as_watcher(host, results)
    further = reconcile_unblocked(host, results)
    rows = [*map(_row, (*results, *further))]
    if root.paths.services.exists():
        from dunscaith.groups.service.sync import sync_services

        for synced in sync_services(host, results):
            rows += [(synced.id, synced.changes, synced.error), *map(_row, synced.results)]
    if as_json:
        told = (row for row in rows if row[1] or row[2])
        show_json([{"id": i, "did": did, "error": error and str(error)} for i, did, error in told])
    else:
        show(*(f"{job_id}: {line}" for job_id, lines, _ in rows for line in lines))
    ids_by_error: dict[str, list[str]] = {}
    for job_id, _, error in filter(lambda row: row[2], rows):
        ids_by_error.setdefault(str(error), []).append(job_id)
    for message, ids in ids_by_error.items():
        tell(f"{ids[0] if len(ids) == 1 else f'{len(ids)} jobs'}: {message}")
    return max((error.exit_code for _, _, error in rows if error), default=0)


def _row(result: Result) -> tuple[str, list[str], DunscaithError | None]:
    """Return a job's id, what the pass did, and its error. A job on another cluster is no error."""
    error = None if isinstance(result.error, OtherClusterError) else result.error
    return result.record.id, list(_changes_made(result)), error


def _changes_made(result: Result) -> Iterator[str]:
    yield from map(sentence, result.events)
    yield from (f"cancelled job {each}, which was no longer needed" for each in result.cancelled)
