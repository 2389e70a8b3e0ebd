"""dunscaith prune"""

from datetime import timedelta
from itertools import chain

import click

from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, tell
from dunscaith.control import prune as pruning
from dunscaith.control.prune import Fate
from dunscaith.errors import BadInputError
from dunscaith.groups.service.record import prune_services
from dunscaith.records.lookup import find_job
from dunscaith.records.root import Root


@click.command()
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--older-than", metavar="D", callback=options.duration, help="Such as 30d.")
@click.option("--with-keys", is_flag=True, help="Also those that hold a --key, which frees it.")
@click.option("--with-outputs", is_flag=True, help="Also those with files that they wrote.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.json_option
@options.root_option
def prune(
    jobs: tuple[str, ...],
    older_than: timedelta | None,
    with_keys: bool,
    with_outputs: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Delete the records of finished jobs, by name or by age.

    Their logs go too, unless they are in a logDir. It prints their ids. A job
    that wrote files in its outputs or its snapshot is kept, unless they were uploaded.

    \b
    Example: dunscaith prune --older-than 30d
    """
    if older_than is None and not jobs:
        raise click.UsageError("name the jobs to delete, or give --older-than")
    root, age = options.existing_host().root, older_than or timedelta()
    named = [_finished(root, each) for each in jobs]
    if not dry_run:
        root.open_to_act()
    ids: dict[Fate, list[str]] = {fate: [] for fate in Fate}
    services = (
        (each, Fate.REMOVED) for each in (() if named else prune_services(root, age, dry_run))
    )
    fates = pruning.prune(root, age, with_keys, dry_run, with_outputs, named)
    for job_id, fate in chain(fates, services):
        ids[fate].append(job_id)
        if fate is Fate.REMOVED and not as_json:
            show(job_id)
    if as_json:
        show_json(ids)
    tell(f"{len(ids[Fate.REMOVED])} {'would be deleted' if dry_run else 'deleted'}")
    if kept := ids[Fate.HOLDS_KEY]:
        tell(f"kept {len(kept)} that hold a key, so that they do not run again; see --with-keys")
    if kept := ids[Fate.NOT_UPLOADED]:
        tell(
            f"kept {len(kept)} whose outputs were not uploaded, or that wrote files in their "
            "snapshot; see pull and --with-outputs"
        )
    if kept := ids[Fate.AWAITED]:
        tell(f"kept {len(kept)} that an unfinished job comes after")
    if kept := ids[Fate.NEWER]:
        tell(f"kept {len(kept)} that need a newer dunscaith")
    tell(
        *(f"{job_id} is damaged and was kept; run dunscaith doctor" for job_id in ids[Fate.DAMAGED])
    )
    return int(bool(ids[Fate.DAMAGED]))


def _finished(root: Root, reference: str) -> str:
    record = find_job(root, reference)
    if member := record.job.member:
        raise BadInputError(f"job {record.id} goes with its sweep; prune {member.sweep}")
    if not record.state.finished:
        raise BadInputError(f"job {record.id} has not finished; cancel it first")
    return record.id
