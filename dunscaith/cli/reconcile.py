"""dunscaith reconcile"""

from collections.abc import Iterator

import click

from dunscaith.cli import options
from dunscaith.cli.events import sentence
from dunscaith.cli.text import show, show_json, tell
from dunscaith.engine.reconcile import Result, reconcile_root
from dunscaith.errors import SchedulerError


@click.command()
@click.option("--cron", is_flag=True, help="Count as the root's watcher for 30 minutes.")
@options.json_option
@options.root_option
def reconcile(cron: bool, as_json: bool) -> int:
    """Make one pass over the unfinished jobs. Silent when nothing happened.

    \b
    Example: dunscaith reconcile
    """
    host = options.host() if cron else options.existing_host()
    root = host.root.open_to_act()
    results = reconcile_root(host)
    blind = bool(results) and all(isinstance(each.error, SchedulerError) for each in results)
    if cron and not blind:
        root.disk.touch(root.paths.watched)
    if as_json:
        rows = [
            {
                "id": each.record.id,
                "did": list(_deeds(each)),
                "error": each.error and str(each.error),
            }
            for each in results
        ]
        show_json([row for row in rows if row["did"] or row["error"]])
    else:
        show(*(f"{each.record.id}: {deed}" for each in results for deed in _deeds(each)))
    troubled: dict[str, list[str]] = {}
    for each in filter(lambda result: result.error, results):
        troubled.setdefault(str(each.error), []).append(each.record.id)
    for message, ids in troubled.items():
        tell(f"{ids[0] if len(ids) == 1 else f'{len(ids)} jobs'}: {message}")
    return max((each.error.exit_code for each in results if each.error), default=0)


def _deeds(result: Result) -> Iterator[str]:
    yield from map(sentence, result.events)
    yield from (f"cancelled job {each}, which was no longer needed" for each in result.cancelled)
