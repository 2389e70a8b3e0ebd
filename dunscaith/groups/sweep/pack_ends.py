"""Finds out why a pack has ended that did not close by itself.

The members that ran in it get their causes as any job does. This is for those that waited for it.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import Handle, Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.observing.evidence import LOG_TAIL
from dunscaith.engine.observing.observe import ACCOUNTS_TIMEOUT
from dunscaith.errors import SchedulerError
from dunscaith.policy.classify import classify
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.records.events import PackClosed, PackStarted
from dunscaith.spec.words import Cause

# After so many packs in a row have ended for no known reason, they are taken to fail at launch.
MOST_UNEXPLAINED = 3


def has_ended(run: Run, started: PackStarted | None) -> bool:
    """Tell whether a pack is over, as opposed to waiting, running or being requeued."""
    is_requeued = started is not None and run.restarts > started.restarts
    is_ending = run.phase is Phase.ENDING and not is_requeued
    return is_ending or run.phase is Phase.ENDED or run.holder is Actor.SCHEDULER


def closing(context: Context, token: str, handle: Handle, run: Run | None) -> PackClosed | None:
    """Return the event for a pack that has ended, or None while better evidence may come."""
    state = context.state
    if (ending := _ending(context, token, handle, run)) is None:
        context.retry("the cause of a pack's end is not certain yet")
        return None
    last = [ending, *(each.ending for each in reversed(state.closed_packs.values()))]
    causes = [each and each.cause for each in last[:MOST_UNEXPLAINED]]
    if causes.count(Cause.UNKNOWN) == MOST_UNEXPLAINED:
        log = context.record.paths.pack(token).batch_log
        detail = f"{MOST_UNEXPLAINED} packs in a row ended, and nothing says why; see {log}"
        ending = Ending(cause=Cause.LAUNCH_FAILED, detail=detail)
    has_run = ending.cause is Cause.CANCELLED and (token, handle) in state.started_packs
    closed = PackClosed(token=token, handle=handle, reason=ending.detail, ending=ending)
    return closed.model_copy(update={"ended_at": run.end}) if run and has_run else closed


def _ending(context: Context, token: str, handle: Handle, run: Run | None) -> Ending | None:
    """Name the cause of a pack's end. `run` is None if the queue has forgotten the pack."""
    ending = classify(_evidence(context, token, handle, run))
    if not ending.inferred:
        return ending
    past: list[Run] | None = []
    with suppress(SchedulerError):
        past = context.scheduler.accounts([handle], {token: context.job.name}, timedelta())
    ended = [each for each in past or () if (each.token, each.phase) == (token, Phase.ENDED)]
    if ended and (run is None or ended[-1].restarts == run.restarts):
        signs = (*(run.signs if run else ()), *ended[-1].signs)
        return classify(_evidence(context, token, handle, replace(ended[-1], signs=signs)))
    if run is None:
        return ending
    is_recent = run.end is not None and context.now() - run.end < ACCOUNTS_TIMEOUT
    return None if run.phase is Phase.ENDING or (past is not None and is_recent) else ending


def _evidence(context: Context, token: str, handle: Handle, run: Run | None) -> Evidence:
    record, started = context.record, context.state.started_packs.get((token, handle))
    restarts = run.restarts if run else started.restarts if started else 0
    log = record.paths.pack(token).batch_log
    text = record.disk.tail(log, LOG_TAIL) if log.name in record.listing(log.parent) else ""
    signs, output = context.host.adapter(context.job.adapter).read_batch_log(
        text, handle.id, restarts
    )
    signs = (*(run.signs if run else ()), *signs)
    nodes = (started.node,) if started and started.restarts == restarts else ()
    if run and run.nodes and not nodes and any(each.cause is Cause.CANCELLED for each in signs):
        signs += context.scheduler.launch_signs(run)
    return Evidence(
        nodes=nodes,
        signs=signs,
        final_state=run.state if run and run.phase is Phase.ENDED else None,
        launch_output=output,
        launch_log=str(log),
    )
