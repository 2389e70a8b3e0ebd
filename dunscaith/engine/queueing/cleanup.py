"""Cancel the jobs in the queue that the record shows to be of no more use."""

from datetime import timedelta
from enum import Enum, auto

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.delivery.upload import is_uploading
from dunscaith.engine.observing.takeover import SUCCESSOR, has_left
from dunscaith.records.state import JobState, Submission
from dunscaith.spec.words import Action, State

# A supervisor that has recorded its attempt's end gets this long to act on it and exit.
EXIT_TIMEOUT = timedelta(minutes=2)


class Work(Enum):
    """What a supervisor can still be doing after its last attempt's end."""

    # Keeping the nodes, as the job's `debug` asks.
    DEBUG = auto()
    UPLOAD = auto()
    # Acting on its own decision, and exiting.
    EXIT = auto()


def cancel_leftovers(context: Context, phases: tuple[Phase, ...], keep_follow_up: bool) -> None:
    """Cancel the job's retired runs that are in these phases, and its needless follow-up jobs."""
    for run in context.view.runs:
        submission = context.state.submissions.get(run.token)
        if submission is None or run.phase not in phases:
            continue
        if run.handle == context.caller.own or run.handle in context.cancelled:
            continue
        if submission.intent.awaits is not None:
            continue  # `follow_up.stop_following_jobs` cancels these
        if submission.intent.follow_up:
            needless = _is_replaced(context, submission) or not keep_follow_up
            if run.phase is Phase.PENDING and needless:
                context.cancel(run.handle)
        elif is_retired(context.state, run):
            if (work := _work_left(context, run)) is None:
                context.cancel(run.handle)
            elif work is Work.EXIT and context.caller.on_compute and context.caller.own is None:
                # If the first node is lost, no other process may be left to end the allocation.
                context.retry("the supervisor has not exited yet")


def is_retired(state: JobState, run: Run) -> bool:
    """Tell whether a run can never start an attempt.

    Once true, this stays true, so it does not matter how old the record or the view is.
    """
    attempt = state.attempt
    if state.finished or attempt.token != run.token:
        return True
    bound = attempt.claim is not None or attempt.via is not Action.RESUBMIT
    return bound and attempt.handle != run.handle


def _is_replaced(context: Context, follow_up: Submission) -> bool:
    """Tell whether a later follow-up job has reached the queue, or the job has been resubmitted."""
    tokens = [each.token for each in context.state.follow_ups]
    if follow_up.token not in tokens:
        return True
    later = context.state.follow_ups[tokens.index(follow_up.token) + 1 :]
    return any(each.handle or context.view.with_token(each.token) for each in later)


def _work_left(context: Context, run: Run) -> Work | None:
    """Return what a retired run's supervisor still has to do, for which the run must stay."""
    here = (run.token, run.handle, run.restarts)
    ran = [a for a in context.state.attempts if a.claim and (a.token, a.handle, a.restarts) == here]
    if run.phase is not Phase.RUNNING or not ran or (end := ran[-1].end) is None:
        return None
    if end is context.state.attempt.end and (kept_until := context.state.kept_until):
        return Work.DEBUG if context.now() < kept_until + EXIT_TIMEOUT else None
    if context.state.finished and is_uploading(context):
        return Work.UPLOAD
    by_itself = end.by.role in ("supervisor", SUCCESSOR) or end.decision.state is State.SUCCEEDED
    if not by_itself or has_left(context, end.by) or context.now() - end.at >= EXIT_TIMEOUT:
        return None
    claim = ran[-1].claim
    if claim and claim.by == end.by and run.nodes and claim.supervisor_node not in run.nodes:
        return None
    return Work.EXIT
