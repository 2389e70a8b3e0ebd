"""Decides whether a sweep's members run in packs, and refuses a member that could not."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dunscaith.adapter import Request, Room, Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.record_format import older_python
from dunscaith.engine.request import first_request, pack_request
from dunscaith.errors import BadInputError, SchedulerError
from dunscaith.policy.packing import is_worth_packing, next_pack
from dunscaith.records.events import Intended, PackStarted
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
    if older := obstacle is None and older_python(host, members[0].python, PackStarted.FORMAT):
        obstacle = f"packs need format {PackStarted.FORMAT}, and {older}"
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
    with suppress(SchedulerError):
        if room.jobs is None and scheduler.second_job_limit(request):  # whose limits are hidden
            room = replace(room, jobs=1)
    return is_worth_packing(room, at_once)


def first_pack(
    host: Host, scheduler: Scheduler, sweep: ResolvedJob, members: Sequence[ResolvedJob]
) -> Request:
    """Build the request of a packed sweep's first pack, for a dry run."""
    first, paths = members[0], host.root.paths
    room = scheduler.pack_room(first_request(first, paths)) or Room(per_node=1, nodes=1)
    wanted = min(sweep.sweep.max_running if sweep.sweep else 1, len(members))
    pack = next_pack(
        first.pack_kind,
        room,
        first.time_limit,
        wanted=wanted,
        members=len(members),
        packs=0,
        nodes=0,
    )
    return pack_request(first, sweep, Intended(token=f"{sweep.id}-2", pack=pack), paths)


def pack_obstacle(host: Host, job: ResolvedJob) -> str | None:
    """Return why a member cannot be one step of an allocation that it shares."""
    reasons = {
        "it has several nodes": job.nodes > 1 or job.resilience.spare_nodes,
        "queue: false needs a job of its own": not job.queue,
        "preload would run outside its step": job.resilience.preload,
        "Pyxis would start its image outside its step": job.containers
        and job.containers.runtime == "pyxis",
    }
    reason = next((text for text, holds in reasons.items() if holds), None)
    reason = reason or host.adapter(job.adapter).pack_obstacle(first_request(job, host.root.paths))
    return reason and f"{job.name} cannot run in a pack: {reason}"
