"""Keeps a small job queued that makes a pass when the attempt's job ends, where cron does not."""

from datetime import timedelta

from dunscaith.adapter import Rebuff
from dunscaith.engine.context import Context
from dunscaith.engine.queue import is_alive
from dunscaith.engine.submission import LONGEST_RETRY_WAIT, new_token, retry_wait, send
from dunscaith.records.events import Intended
from dunscaith.records.state import Submission
from dunscaith.spec.words import Action

# Between one follow-up that could not settle the job and the next.
PAUSE = timedelta(minutes=5)


def queue_follow_up(context: Context, needed: bool) -> None:
    """`needed` says that the job is unfinished or that a delivery is owed."""
    job, root, watched = context.job, context.host.root, context.state.last_handle
    stranded = _is_left_unsettled(context) and bool(job.rules or job.has_deliveries)
    wanted = job.policy.wants_follow_up or job.has_deliveries
    wanted = stranded or (wanted and not context.state.finished)
    if not (needed and wanted and watched and job.follow_ups and job.submit_from_compute):
        return
    last = next(reversed(context.state.follow_ups), None)
    repeat = last is not None and last.intent.after == watched
    if (last and repeat and _will_do(context, last)) or root.has_watcher() or root.pause_file():
        return
    over = context.fresh and not is_alive(context.view.run(watched, _token_of_watched(context)))
    fired = last is not None and last.handle is not None
    delay = int(PAUSE.total_seconds()) if repeat and fired and over else 0
    token = new_token(context)
    send(context, Intended(token=token, follow_up=True, after=watched, delay_seconds=delay))
    rebuff = context.state.submissions[token].rebuff
    context.unsettled |= rebuff is not None and rebuff.rebuff is not Rebuff.REFUSED


def _is_left_unsettled(context: Context) -> bool:
    attempt = context.state.attempt
    requeued = attempt.via is Action.REQUEUE and attempt.claim is None
    abandoned = attempt.handle == context.caller.own and not requeued
    return context.caller.leaving and (context.unsettled or abandoned)


def _token_of_watched(context: Context) -> str | None:
    return next(each.token for each in reversed(context.state.attempts) if each.handle)


def _will_do(context: Context, follow_up: Submission) -> bool:
    if follow_up.token in context.submitted:
        return True
    run = context.view.bearer(follow_up.token)
    if run and run.handle == context.caller.own:
        return context.unsettled and not context.caller.leaving
    if run or follow_up.handle:
        return is_alive(run)
    rebuff = follow_up.rebuff
    if rebuff and rebuff.rebuff is Rebuff.REFUSED:
        return context.now() - rebuff.at < LONGEST_RETRY_WAIT
    waiting = context.in_flight(follow_up.intent)
    if rebuff:
        waiting = context.now() - rebuff.at < retry_wait(follow_up)
    context.unsettled |= waiting
    return waiting
