"""Applies one command to several jobs, given by name or chosen by the selectors of `list`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from dunscaith.cli import options
from dunscaith.cli.text import show_json, tell
from dunscaith.errors import DunscaithError, readable
from dunscaith.frozen import frozen
from dunscaith.policy.fact import Fact
from dunscaith.query.listing import Selection, list_jobs
from dunscaith.records.lookup import find_job
from dunscaith.records.summary import UNREADABLE
from dunscaith.spec.words import State


@frozen
class Chosen:
    ids: Sequence[str]
    # One job was named, so its JSON is an object and not a list.
    is_single: bool


def choose(
    references: Sequence[str],
    filters: Mapping[str, Any],
    fits: Callable[[State], bool],
    services: bool = False,
) -> Chosen:
    """Look up every named job, or select the jobs whose state `fits`, before acting on any."""
    selection = Selection(**filters)
    if bool(references) == (selection != Selection()):
        but = ", but not both" if references else ""
        raise click.UsageError(f"name the jobs, or give a selector such as --name or --state{but}")
    if references:
        return Chosen(
            [*dict.fromkeys(_find(reference, services) for reference in references)],
            len(references) == 1,
        )
    rows = list(list_jobs([options.host_with_root()], selection))
    tell(*(f"{row.id} is left out: {row.warning}" for row in rows if row.state in UNREADABLE))
    ids = [row.id for row in rows if row.state not in UNREADABLE and fits(State(row.state))]
    if not ids:
        command = click.get_current_context().info_name
        nothing = "no job matches; selectors take a sweep whole, and not its members"
        tell(f"no job that matches is one to {command}" if rows else nothing)
    return Chosen(sorted(ids), False)


def act_on(
    chosen: Chosen, act: Callable[[str], Fact], as_json: bool, newest_first: bool = False
) -> int:
    """Apply an action to each job, and return the worst exit code.

    One job's error does not stop the others. The oldest job goes first, as in a chain of dependent
    jobs, unless `newest_first` is set.
    """
    done, code = {}, 0
    for job_id in sorted(chosen.ids, reverse=newest_first):
        try:
            done[job_id] = act(job_id).model_dump(mode="json")
        except (DunscaithError, OSError) as error:
            if chosen.is_single:
                raise
            tell(*f"{job_id}: {readable(error)}".split("\n"))
            code = max(code, error.exit_code if isinstance(error, DunscaithError) else 1)
    if as_json:
        statuses = [done[job_id] for job_id in chosen.ids if job_id in done]
        show_json(statuses[0] if chosen.is_single else statuses)
    return code


def _find(reference: str, services: bool) -> str:
    host = options.host()
    service = options.service(host, reference) if services else None
    return (service or find_job(host.root, reference)).id
