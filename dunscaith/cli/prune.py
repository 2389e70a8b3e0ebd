"""dunscaith prune"""

from datetime import timedelta
from itertools import chain

import click

from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.control import prune as pruning
from dunscaith.control.prune import Fate
from dunscaith.groups.service.prune import prune_services


@click.command()
@click.option(
    "--older-than", metavar="D", required=True, callback=options.duration, help="Such as 30d."
)
@click.option("--with-keys", is_flag=True, help="Also those that hold a --key, which frees it.")
@click.option("--with-outputs", is_flag=True, help="Also those whose outputs were not uploaded.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.json_option
@options.root_option
def prune(
    older_than: timedelta, with_keys: bool, with_outputs: bool, dry_run: bool, as_json: bool
) -> int:
    """Delete the records and logs of jobs that finished long ago, and print their ids.

    \b
    Example: dunscaith prune --older-than 30d
    """
    root = options.existing_host().root
    if root.exists and not dry_run:
        root.open_to_act()
    ids: dict[Fate, list[str]] = {fate: [] for fate in Fate}
    services = ((each, Fate.REMOVED) for each in prune_services(root, older_than, dry_run))
    jobs = pruning.prune(root, older_than, with_keys, dry_run, with_outputs)
    for job_id, fate in chain(jobs, services):
        ids[fate].append(job_id)
        if fate is Fate.REMOVED and not as_json:
            show(job_id)
    if as_json:
        show_json(ids)
    tell(f"{len(ids[Fate.REMOVED])} {'would be deleted' if dry_run else 'deleted'}")
    if kept := ids[Fate.HOLDS_KEY]:
        tell(f"kept {len(kept)} that hold a key, so that they do not run again; see --with-keys")
    if kept := ids[Fate.NOT_UPLOADED]:
        tell(f"kept {len(kept)} whose outputs were not uploaded; see pull and --with-outputs")
    if kept := ids[Fate.NEWER]:
        tell(f"kept {len(kept)} that need a newer dunscaith")
    tell(
        *(f"{job_id} is damaged and was kept; run dunscaith doctor" for job_id in ids[Fate.DAMAGED])
    )
    return int(bool(ids[Fate.DAMAGED]))
