"""Submits a sweep's next pack, at the largest size that the site takes."""

from dataclasses import dataclass, replace
from datetime import timedelta
from math import ceil

from dunscaith.adapter import Rebuff, Room
from dunscaith.engine.context import Context
from dunscaith.engine.queueing.submission import (
    LATE_ARRIVAL,
    LONGEST_RETRY_WAIT,
    attempt_intent,
    new_token,
    send_request,
)
from dunscaith.engine.request import first_request, pack_request
from dunscaith.engine.submit_limit import current_limit, make_room
from dunscaith.groups.sweep.ready import as_it_runs
from dunscaith.policy.packing import next_pack
from dunscaith.records.state import Submission


@dataclass(frozen=True)
class Demand:
    """What a sweep lacks for one kind of member."""

    # Over the member of that kind that can start first.
    first: Context
    # How many more are to run at once, how many can already, and how many are left to run.
    wanted: int
    places: int
    members: int
    # The sweep's open packs, of any kind.
    packs: int


def submit_pack(context: Context, demand: Demand) -> Submission | None:
    """Submit one pack, and return its last submission, or None if this is not the time."""
    scheduler, paths, job = (
        context.scheduler,
        context.host.root.paths,
        as_it_runs(demand.first.record),
    )
    if _is_backing_off(context):
        context.retry("the next pack is not queued yet")
        return None
    room = scheduler.pack_room(first_request(job, paths)) or Room(per_node=1, nodes=1)
    sent = None
    while pack := next_pack(
        job.pack_kind,
        room,
        job.time_limit,
        wanted=demand.wanted,
        members=ceil(demand.members * demand.wanted / (demand.wanted + demand.places)),
        packs=demand.packs,
        nodes=demand.places // max(room.per_node, 1),
    ):
        if (limit := current_limit(context)) and not make_room(context, limit):
            break
        is_plain = sent is not None and bool(sent.intent.exclude)
        intent = attempt_intent(demand.first, new_token(context), is_plain)
        intent = intent.model_copy(update={"pack": pack, "held": False})
        request = pack_request(job, context.job, intent, paths)
        request = replace(request, first=not context.state.started_packs)
        if pack.size == 1 or not scheduler.obstacle(request):
            send_request(context, intent, request)
            sent = context.state.submissions[intent.token]
            if not sent.is_refused or (pack.size == 1 and not intent.exclude):
                break
        room = replace(room, per_job=max(pack.size // 2, 1))
    return sent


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
