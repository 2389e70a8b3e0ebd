"""Keeps a small job queued that makes a pass when the attempt's job ends, where cron does not."""

from datetime import timedelta

from dunscaith.adapter import Rebuff
from dunscaith.engine.sight import is_alive
from dunscaith.engine.submission import LONGEST_RETRY_WAIT, new_token, retry_wait, send
from dunscaith.engine.turn import Turn
from dunscaith.records.events import Intended
from dunscaith.records.state import Submission
from dunscaith.spec.words import Action

# Between one follow-up that could not settle the job and the next.
PAUSE = timedelta(minutes=5)


def queue_follow_up(turn: Turn, needed: bool) -> None:
    """`needed` says that the job is unfinished or that an errand is owed."""
    job, root, watched = turn.job, turn.host.root, turn.state.last_handle
    stranded = _is_left_unsettled(turn) and bool(job.rules or job.has_errands)
    wanted = job.policy.wants_follow_up or job.has_errands
    wanted = stranded or (wanted and not turn.state.finished)
    if not (needed and wanted and watched and job.follow_ups and job.submit_from_compute):
        return
    last = next(reversed(turn.state.follow_ups), None)
    repeat = last is not None and last.intent.after == watched
    if (last and repeat and _will_do(turn, last)) or root.has_watcher() or root.pause_file():
        return
    over = turn.fresh and not is_alive(turn.sight.run(watched, _token_of_watched(turn)))
    fired = last is not None and last.handle is not None
    delay = int(PAUSE.total_seconds()) if repeat and fired and over else 0
    token = new_token(turn)
    send(turn, Intended(token=token, follow_up=True, after=watched, delay_seconds=delay))
    rebuff = turn.state.submissions[token].rebuff
    turn.unsettled |= rebuff is not None and rebuff.rebuff is not Rebuff.REFUSED


def _is_left_unsettled(turn: Turn) -> bool:
    attempt = turn.state.attempt
    requeued = attempt.via is Action.REQUEUE and attempt.claim is None
    abandoned = attempt.handle == turn.caller.own and not requeued
    return turn.caller.leaving and (turn.unsettled or abandoned)


def _token_of_watched(turn: Turn) -> str | None:
    return next(each.token for each in reversed(turn.state.attempts) if each.handle)


def _will_do(turn: Turn, follow_up: Submission) -> bool:
    if follow_up.token in turn.submitted:
        return True
    run = turn.sight.bearer(follow_up.token)
    if run and run.handle == turn.caller.own:
        return turn.unsettled and not turn.caller.leaving
    if run or follow_up.handle:
        return is_alive(run)
    rebuff = follow_up.rebuff
    if rebuff and rebuff.rebuff is Rebuff.REFUSED:
        return turn.now() - rebuff.at < LONGEST_RETRY_WAIT
    waiting = turn.in_flight(follow_up.intent)
    if rebuff:
        waiting = turn.now() - rebuff.at < retry_wait(follow_up)
    turn.unsettled |= waiting
    return waiting
