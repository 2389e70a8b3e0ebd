"""Submits a sweep's next pack, at the largest size that the site takes."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from math import ceil

from dunscaith.adapter import Pack, Rebuff, Room
from dunscaith.engine.context import Context
from dunscaith.engine.queueing.submission import (
    LATE_ARRIVAL,
    LONGEST_RETRY_WAIT,
    attempt_intent,
    new_token,
    send_request,
    submitter_variables,
)
from dunscaith.engine.request import first_request, pack_request
from dunscaith.engine.submit_limit import current_limit, make_room
from dunscaith.groups.sweep.pack_demand import Demand
from dunscaith.groups.sweep.ready import as_it_runs, kind_of, needs_own_node
from dunscaith.policy.packing import narrowed, next_pack
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import Submission


def submit_pack(context: Context, demand: Demand) -> Submission | None:
    """Submit one pack, and return its last submission, or None if this is not the time."""
    scheduler, paths, sent = context.scheduler, context.host.root.paths, None
    if _is_backing_off(context):
        context.retry("the next pack is not queued yet")
        return None
    job = as_it_runs(demand.first.record)
    room = scheduler.pack_room(first_request(job, paths)) or Room(per_node=1, nodes=1)
    if needs_own_node(demand.first.record):
        room = replace(room, per_node=1)
    sizes = [*_sizes(job, room, demand)]
    if not sizes or ((limit := current_limit(context)) and not make_room(context, limit)):
        return None
    variables = submitter_variables(demand.first.record) if job.is_batch else {}
    for pack in sizes:
        intent = attempt_intent(demand.first, new_token(context), plain=False)
        # The smallest is tried with every node, since a bad one is better than none.
        exclude = () if pack is sizes[-1] and sent else intent.exclude
        intent = intent.model_copy(update={"pack": pack, "exclude": exclude})
        request = pack_request(job, context.job, intent, paths)
        request = replace(request, first=not context.state.started_packs, variables=variables)
        if pack is sizes[-1] or not scheduler.obstacle(request):
            send_request(context, intent, request)
            if not (sent := context.state.submissions[intent.token]).is_refused:
                break
    return sent


def _sizes(job: ResolvedJob, room: Room, demand: Demand) -> Iterator[Pack]:
    """Yield ever smaller packs, down to one for a single member."""
    size = partial(
        next_pack,
        kind_of(demand.first.record),
        limit=job.time_limit,
        wanted=demand.wanted,
        members=ceil(demand.members * demand.wanted / (demand.wanted + demand.places)),
        packs=demand.packs,
        nodes=demand.places // room.per_node,
    )
    last = None
    while (pack := size(room)) and pack != last:
        yield (last := pack)
        room = narrowed(room, pack)


def _is_backing_off(context: Context) -> bool:
    """Tell whether the last pack's submission failed too lately for another to be tried."""
    packs = context.state.packs
    failures = next((at for at, each in enumerate(reversed(packs)) if each.handle), len(packs))
    if not failures or (rebuff := packs[-1].rebuff) is None:
        return False
    if packs[-1].token in context.submitted:
        return True
    if rebuff.rebuff is Rebuff.BUSY and context.caller.leaving:
        return False  # the caller's exit may free a place in the queue
    wait = min(timedelta(seconds=2 ** min(failures, 9)), LONGEST_RETRY_WAIT)
    wait = max(wait, LATE_ARRIVAL) if rebuff.rebuff is Rebuff.UNCLEAR else wait
    return context.now() - rebuff.at < wait
