"""Decides whether a sweep's members run in packs, and refuses a member that could not."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dunscaith.adapter import Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.errors import BadInputError, SchedulerError
from dunscaith.policy.packing import is_worth_packing
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.job import SweepSpec


def is_packed(
    host: Host, scheduler: Scheduler, sweep: SweepSpec, members: Sequence[ResolvedJob]
) -> bool:
    """Return the sweep's `pack`, or else what suits the site. Raise if it cannot be packed."""
    if sweep.pack is False:
        return False
    kinds = {(each.pack_kind, each.resilience.preload, each.image): each for each in members}
    obstacle = next(filter(None, (pack_obstacle(host, each) for each in kinds.values())), None)
    if obstacle and sweep.pack:
        raise BadInputError(f"{obstacle}; remove pack")
    first, adapter = members[0], host.adapter(members[0].adapter)
    script = sweep.members[0].job.script
    text = script.text if script else " ".join(first.command)
    if obstacle or (not sweep.pack and adapter.wants_own_job(first.options, text)):
        return False
    request, at_once = first_request(first, host.root.paths), min(sweep.max_running, len(members))
    if (room := scheduler.pack_room(request)) is None or sweep.pack:
        return room is not None
    whole_nodes = False
    with suppress(SchedulerError):
        whole_nodes = scheduler.dry_run(request).whole_nodes
        if room.jobs is None and scheduler.second_job_limit(request):  # whose limits are hidden
            room = replace(room, jobs=1)
    return is_worth_packing(room, at_once, whole_nodes=whole_nodes)


def pack_obstacle(host: Host, job: ResolvedJob) -> str | None:
    """Return why a member cannot be one step of an allocation that it shares."""
    reasons = {
        "it has several nodes": job.nodes > 1 or job.resilience.spare_nodes,
        "preload would run outside its step": job.resilience.preload,
        "Pyxis would start its image outside its step": job.containers
        and job.containers.runtime == "pyxis",
    }
    reason = next((text for text, holds in reasons.items() if holds), None)
    reason = reason or host.adapter(job.adapter).pack_obstacle(first_request(job, host.root.paths))
    return reason and f"{job.name} cannot run in a pack: {reason}"
