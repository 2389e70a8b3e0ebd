"""One job's turn: record what has happened, then do what the record calls for."""

from dunscaith.adapter import Phase
from dunscaith.engine.errands import owes_errands
from dunscaith.engine.follow_up import queue_follow_up
from dunscaith.engine.observe import observe
from dunscaith.engine.secrets import remove_spent
from dunscaith.engine.submission import submit_attempt
from dunscaith.engine.sweep import sweep
from dunscaith.engine.turn import Turn
from dunscaith.engine.upload import owes_upload
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor
from dunscaith.records import events as e


def advance(turn: Turn) -> None:
    """Raises OutrunError when another process has recorded something first."""
    while event := observe(turn):
        turn.unsettled = False
        turn.record.commit(event)
        if isinstance(event, e.Ended) and turn.state.attempt.awaits_requeue:
            _requeue(turn)
    if turn.sight.error:
        _remove_secrets(turn)
        raise turn.sight.error
    # What is pending goes first, to make room under a limit on submitted jobs. What is running
    # goes last, since this process may be part of it.
    sweep(turn, (Phase.PENDING,), keep_follow_up=True)
    while submit_attempt(turn):
        pass
    _set_hold(turn)
    tidy(turn)


def tidy(turn: Turn) -> None:
    """Leave in the queue what the job still needs, and nothing else."""
    owing = owes_errands(turn.job, turn.state)
    turn.unsettled |= owing and turn.state.finished
    queue_follow_up(turn, needed=owing or not turn.state.finished)
    needed = owes_errands(turn.job, turn.state) or not turn.state.finished
    _remove_secrets(turn)
    sweep(turn, (Phase.PENDING, Phase.RUNNING), keep_follow_up=needed)
    if not needed:
        turn.host.root.unmark(turn.record)


def _remove_secrets(turn: Turn) -> None:
    remove_spent(turn.record, uploading=owes_upload(turn.job, turn.state))


def _requeue(turn: Turn) -> None:
    """Requeueing is not safe to repeat, so only the writer of the decision does it, once."""
    handle, turn.fresh = turn.state.attempt.handle, False
    if handle is None:
        return
    try:
        turn.scheduler.requeue(handle)
    except SchedulerError as error:
        turn.record.commit(e.Widened(reason=str(error)))
    else:
        turn.record.commit(e.Requeued())


def _set_hold(turn: Turn) -> None:
    state, run = turn.state, turn.run
    wanted = state.hold is not None
    if state.finished or not turn.fresh or wanted == state.held_in_queue:
        return
    if run is None or run.phase is not Phase.PENDING or run.holder is Actor.ADMINISTRATOR:
        return
    turn.fresh = False
    (turn.scheduler.hold if wanted else turn.scheduler.release)(run.handle)
    turn.record.insist(e.HoldSet(token=run.token, held=wanted))
