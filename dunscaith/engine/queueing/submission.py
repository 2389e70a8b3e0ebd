"""Get the current attempt into the queue, exactly once.

The intent is recorded before sbatch is called, and its token goes into the job's name. If the
answer is lost, a later pass finds the job by that token.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from math import ceil

from dunscaith.adapter import Handle, Phase, Rebuff, Request, Run, Size, SubmitError
from dunscaith.engine.context import Context
from dunscaith.engine.observing.bad_nodes import find_bad_nodes
from dunscaith.engine.observing.dependencies import run_still_saving, time_members_may_save
from dunscaith.engine.observing.observe import no_capacity
from dunscaith.engine.observing.other_writers import ending_writer, time_packed_writer_saves
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.engine.queueing.exclusion import choose_exclusion
from dunscaith.engine.request import build_request
from dunscaith.engine.submit_limit import current_limit, make_room
from dunscaith.errors import SchedulerError
from dunscaith.policy.custody import FORBIDDEN
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.records import events as e
from dunscaith.records.record import Record
from dunscaith.records.state import Submission
from dunscaith.spec.words import Cause, State

# A try is unclear if sbatch failed in a way that may have left a job in the queue.
MOST_UNCLEAR_TRIES = 3
# The controller can still be working on a request after its sender has given up.
LATE_ARRIVAL = timedelta(seconds=15)
LONGEST_RETRY_WAIT = timedelta(minutes=5)


def submit_attempt(context: Context) -> bool:
    """Take one step towards queueing the attempt. Return False if there is none to take now."""
    state = context.state
    if state.finished or state.attempt.handle or context.record.is_waiting or context.job.is_packed:
        return False
    submission = state.submission
    if submission and (event := _give_up(context, submission)):
        context.record.commit(event)
        return True
    if not _is_due(context, submission) or context.host.root.pause_file():
        context.retry("the next attempt is not queued yet")
        return False
    if (limit := current_limit(context)) and not make_room(context, limit):
        detail = f"no job can be submitted from a compute node: {limit.reason}"
        is_expected = limit is FORBIDDEN or (limit.is_count and context.job.is_deferred)
        if not (is_expected or state.hold or state.attempt.no_capacity):
            context.record.commit(e.Noticed(cause=Cause.NO_CAPACITY, detail=detail))
        return False
    token = submission.token if submission else new_token(context)
    is_refused = submission is not None and submission.is_refused
    send(context, attempt_intent(context, token, plain=is_refused))
    context.view_is_current = False
    return True


def new_token(context: Context) -> str:
    """Make a token from the number of the event that is about to record it."""
    return f"{context.job.id}-{context.state.version + 1}"


def send(context: Context, intent: e.Intended, size: Size = Size.SMALL) -> None:
    """Submit the job's attempt or its follow-up job."""
    request = build_request(context.job, context.state, intent, context.host.root.paths, size)
    if context.job.is_batch and not intent.follow_up:
        request = replace(request, variables=submitter_variables(context.record))
    send_request(context, intent, request)


def submitter_variables(record: Record) -> dict[str, str]:
    environment = record.read_revised(record.paths.environment, record.job)
    return {k: v for k, v in environment.items() if k not in record.job.env_names}


def send_request(context: Context, intent: e.Intended, request: Request) -> None:
    """Record the intent, submit the job, and record the answer."""
    record, scheduler = context.record, context.scheduler
    # The scheduler does not make the log's directory, and fails the job with no message.
    record.make_directory(request.log.parent)
    script = scheduler.script(request).encode(errors="surrogateescape")
    record.commit(intent)
    answer: e.Event
    try:
        record.disk.write(request.script, script)
        answer = e.Submitted(token=intent.token, handle=scheduler.submit(request))
    except SubmitError as error:
        answer = e.NotSubmitted(token=intent.token, rebuff=error.rebuff, message=str(error))
    context.submitted.add(intent.token)
    expected = context.state.version + 1
    record.insist(answer)
    if context.state.version != expected:
        context.view_is_current = False
    if isinstance(answer, e.Submitted) and context.state.finished:
        # Whoever finished the job meanwhile could not see this one, so this pass cancels it.
        context.view.runs.append(Run(answer.handle, intent.token, Phase.PENDING, ""))


def retry_wait(submission: Submission) -> timedelta:
    """Return the back-off between a submission's latest try and its next."""
    if submission.rebuff is None or submission.rebuff.rebuff is Rebuff.UNCLEAR:
        return LATE_ARRIVAL
    return min(timedelta(seconds=2 ** min(submission.tries, 9)), LONGEST_RETRY_WAIT)


def _is_due(context: Context, submission: Submission | None) -> bool:
    """Tell whether it is time to submit the attempt, or to try its submission again."""
    if submission is None:
        # A refusal comes at once, so its back-off cannot be spent in the queue.
        before = context.state.since_opening[-2:-1]
        refused = bool(before) and before[0].handle is None
        return not (refused and _delay_left(context))
    if _can_ask_for_less(context, submission):
        return True
    if submission.rebuff is None and context.in_flight(submission.intent):
        return False
    if submission.unclear_tries and not context.view_is_current:
        return False  # the token has to be looked up first
    if _may_have_room(context, submission):
        return True
    return context.now() - (submission.rebuff or submission.intent).at >= retry_wait(submission)


def _may_have_room(context: Context, submission: Submission) -> bool:
    """Tell whether to skip the back-off, because the caller's exit frees a place in the queue."""
    is_busy = submission.rebuff is not None and submission.rebuff.rebuff is Rebuff.BUSY
    is_untried = submission.token not in context.submitted and not context.state.last_handle
    return is_busy and is_untried and context.job.is_deferred and context.caller.leaving


def _give_up(context: Context, submission: Submission) -> e.Event | None:
    """Return the event that settles a failed submission, or None if it is to be tried again."""
    state, rebuff = context.state, submission.rebuff
    if submission.unclear_tries >= MOST_UNCLEAR_TRIES and _is_due(context, submission):
        said = f"; the last said: {rebuff.message}" if rebuff else ""
        return e.Escalated(reason=f"three tries to submit got no clear answer{said}")
    if rebuff is None or submission.unclear_tries or _can_ask_for_less(context, submission):
        return None
    if state.awaits_first_job and not context.job.is_deferred:
        return e.Ended(
            attempt=state.attempt.number,
            ending=Ending(cause=Cause.NO_CAPACITY, detail=rebuff.message),
            decision=Decision(state=State.FAILED, note="it was never queued"),
            tasks_dead=True,
        )
    if not submission.is_refused:
        return None
    if state.hold:
        return e.Escalated(reason=f"the held attempt could not be queued: {rebuff.message}")
    return no_capacity(context, rebuff.message)


def _can_ask_for_less(context: Context, submission: Submission) -> bool:
    """Tell whether a refused attempt can do without excluded nodes, or a later one spares."""
    has_spares = submission.intent.spare_nodes and context.state.last_handle
    return submission.is_refused and bool(submission.intent.exclude or has_spares)


def attempt_intent(context: Context, token: str, plain: bool) -> e.Intended:
    """Build the intent for the attempt. With `plain`, ask for as little as it can do with."""
    spares = 0 if plain and context.state.last_handle else context.job.resilience.spare_nodes
    runs = _queue_for_writers(context)
    saving = max(time_members_may_save(context), time_packed_writer_saves(context, runs))
    intent = e.Intended(
        token=token,
        after=_predecessor(context) or run_still_saving(context) or ending_writer(context, runs),
        delay_seconds=max(_delay_left(context), ceil(saving.total_seconds())),
        held=context.state.hold is not None,
        spare_nodes=spares,
    )
    bad = find_bad_nodes(context)
    if plain or not (bad.broken or bad.suspect or bad.faulty):
        return intent
    try:
        exclude, spares = choose_exclusion(context, bad, context.job.nodes, spares)
    except SchedulerError:
        if bad.broken or bad.suspect:
            raise
        return intent  # another job's fault must not hold this one up
    return intent.model_copy(update={"exclude": exclude, "spare_nodes": spares})


def _queue_for_writers(context: Context) -> list[Run]:
    """Read the queue before a first attempt, in case another job is still saving in its place."""
    with suppress(SchedulerError):  # and then the submission itself is likely to fail
        if context.job.checkpoint and len(context.state.since_opening) == 1:
            return context.scheduler.queue(None)
    return []


def _delay_left(context: Context) -> int:
    attempt = context.state.attempt
    left = (attempt.opened_at + attempt.delay - context.now()).total_seconds()
    return max(ceil(left), 0) if attempt.delay else 0


def _predecessor(context: Context) -> Handle | None:
    """Return the previous attempt's job, if it is still in the queue and must end first.

    A job that lost a node can take minutes to end. The lease replaces that wait, unless the
    surviving nodes still have to clean up.
    """
    last = next((each for each in reversed(context.state.attempts) if each.claim), None)
    if last is None or last.end is None or not last.end.run_alive:
        return None
    if last.in_pack:  # whose end may be far off, so only tasks that may live until then count
        is_queued = context.view.run(last.handle, last.token)
        return last.handle if is_queued and alive_for(context, last) is None else None
    if last.end.ending.cause is Cause.NODE_LOST and not context.job.launch.clean_up_node:
        return None
    return last.handle if context.view.run(last.handle, last.token) else None
