"""Cancel the jobs in the queue that the record shows to be of no more use."""

from datetime import timedelta

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.delivery.upload import is_uploading
from dunscaith.engine.observing.takeover import SUCCESSOR, has_left
from dunscaith.records.state import JobState, Submission
from dunscaith.spec.words import Action, State

# A supervisor that has recorded its attempt's end gets this long to act on it and exit.
EXIT_TIMEOUT = timedelta(minutes=2)


def cancel_leftovers(context: Context, phases: tuple[Phase, ...], keep_follow_up: bool) -> None:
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
            useless = run.phase is Phase.PENDING and needless
        else:
            useless = is_retired(context.state, run) and not _let_finish(context, run)
        if useless:
            context.cancel(run.handle)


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


def _let_finish(context: Context, run: Run) -> bool:
    """Leave a retired run alone, and return True, while its supervisor still has work to do.

    That is so for a while after its attempt's end, during an upload, and while `debug` keeps it.
    """
    here = (run.token, run.handle, run.restarts)
    ran = [a for a in context.state.attempts if a.claim and (a.token, a.handle, a.restarts) == here]
    if run.phase is not Phase.RUNNING or not ran or (end := ran[-1].end) is None:
        return False
    if end is context.state.attempt.end and (kept_until := context.state.kept_until):
        return context.now() < kept_until + EXIT_TIMEOUT
    if context.state.finished and is_uploading(context):
        return True
    by_itself = end.by.role in ("supervisor", SUCCESSOR) or end.decision.state is State.SUCCEEDED
    if not by_itself or has_left(context, end.by) or context.now() - end.at >= EXIT_TIMEOUT:
        return False
    claim = ran[-1].claim
    if claim and claim.by == end.by and run.nodes and claim.supervisor_node not in run.nodes:
        return False
    # If the first node is lost, the caller may be the last of the allocation that can end it.
    if context.caller.on_compute and context.caller.own is None:
        context.retry("the supervisor has not exited yet")
    return True
