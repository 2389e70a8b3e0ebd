"""Folds a job's events into its state."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Actor, Ending
from dunscaith.records import events as e
from dunscaith.records.state import Attempt, Hold, JobState, StateChange, Submission, Upload
from dunscaith.spec.words import Action, Cause, State

NEW_RESOURCES = "new resources need a new allocation"


def fold(job: JobState, event: e.Event) -> JobState:
    job = _apply(job, event)
    version, changes = job.version + 1, job.changes
    if job.attempts and (not changes or changes[-1].state is not job.state):
        changes += (StateChange(version, job.state),)
    return replace(job, version=version, changes=changes, updated_at=event.at)


def _apply(job: JobState, event: e.Event) -> JobState:
    match event:
        case e.Opened() | e.Reopened():
            return _apply_updates(_opened(job, event))
        case e.Intended():
            return _intended(job, event)
        case e.Submitted():
            return _submitted(job, event)
        case e.NotSubmitted():
            return _not_submitted(job, event)
        case e.Claimed():
            return _claimed(job, event)
        case e.PackStarted():
            started = {**job.started_packs, (event.token, event.handle): event}
            return replace(job, started_packs=started)
        case e.PackClosed():
            closed = {(event.token, event.handle): event, **job.closed_packs}
            return replace(job, closed_packs=closed)
        case e.Prepared():
            return replace(job, prepared=True)
        case e.Missing():
            return _with_attempt(job, missing_since=event.at)
        case e.Found():
            return _with_attempt(job, missing_since=None, no_capacity=None)
        case e.Requeued():
            return _with_attempt(job, awaits_requeue=False)
        case e.Ended():
            return _apply_updates(_ended(job, event))
        case e.Widened():
            return _widened(job, event.reason)
        case e.Changed():
            return _changed(job, event)
        case e.Cleared():
            return replace(job, cleared=job.first_attempt, cleared_at=event.at)
        case e.MembersResubmitted():
            return replace(job, turns=job.turns + event.turns)
        case e.MembersAdded():
            return _apply_updates(replace(job, revised=event.job, turns=job.turns + event.turns))
        case e.SweepEnded():
            return _closed(job, event, event.state, event.cause, event.reason)
        case e.Noticed():
            return _noticed(job, event)
        case e.Idled():
            change = StateChange(job.version + 1, job.state, idled=event)
            return _with_attempt(replace(job, changes=(*job.changes, change)), has_idled=True)
        case e.Escalated():
            return _closed(job, event, State.ESCALATED, None, event.reason)
        case e.Cancelled():
            return _closed(job, event, State.CANCELLED, Cause.CANCELLED, event.reason)
        case e.HoldAsked():
            return replace(job, hold=Hold(Actor.OWNER, event.at))
        case e.ReleaseAsked():
            # An adopted job may be from a try that was held, so it is released to be sure.
            may_be_held = job.hold and job.submission and job.submission.mixed
            is_held = job.held_in_queue or bool(may_be_held and not job.attempt.claim)
            return replace(job, hold=None, held_in_queue=is_held)
        case e.HoldSet():
            waiting = job.attempt.token == event.token and not (job.attempt.claim or job.finished)
            return replace(job, held_in_queue=event.held) if waiting else job
        case e.Notifying() | e.Notified():
            return replace(job, changes=tuple(_notified(change, event) for change in job.changes))
        case e.Uploading() | e.Uploaded():
            return replace(job, upload=_uploaded(job.upload, event))
        case e.FormatRaised():
            return replace(job, format=event.format)
        case e.Voided() | e.TurnedAway() | e.Pruned():
            return job


def _with_attempt(job: JobState, /, **changes: Any) -> JobState:
    """Return the state with these fields of the current attempt replaced."""
    return replace(job, attempts=(*job.attempts[:-1], replace(job.attempt, **changes)))


def _with_submission(job: JobState, submission: Submission) -> JobState:
    return replace(job, submissions={**job.submissions, submission.token: submission})


def _opened(job: JobState, event: e.Opened | e.Reopened) -> JobState:
    memory = job.attempt.memory if job.attempts else None
    attempt = Attempt(len(job.attempts) + 1, event.at, memory=memory)
    attempts = (*job.attempts, attempt)
    return replace(job, attempts=attempts, first_attempt=attempt.number, outcome=None, note="")


def _intended(job: JobState, event: e.Intended) -> JobState:
    if earlier := job.submissions.get(event.token):
        again = replace(earlier, intent=event, tries=earlier.tries + 1, rebuff=None)
        job = _with_submission(
            job, replace(again, mixed=earlier.mixed or earlier.intent.held != event.held)
        )
    else:
        job = _with_submission(job, Submission(event, job.attempt.number))
    if event.follow_up or event.pack:
        return job
    return _with_attempt(replace(job, held_in_queue=event.held), token=event.token)


def _submitted(job: JobState, event: e.Submitted) -> JobState:
    submission = job.submissions[event.token]
    if submission.handle is None:
        job = _with_submission(job, replace(submission, handle=event.handle))
    if job.attempt.token != event.token or job.attempt.handle:
        return job
    if event.adopted and submission.mixed:
        # The job may come from a held try or an unheld one, so assume that its hold is wrong until
        # the hold is seen or set.
        job = replace(job, held_in_queue=job.hold is None)
    return _with_attempt(job, handle=event.handle, submitted_at=event.at, no_capacity=None)


def _claimed(job: JobState, event: e.Claimed) -> JobState:
    if event.token in job.submissions:
        job = _submitted(job, e.Submitted(at=event.at, token=event.token, handle=event.handle))
    else:
        job = _with_attempt(
            job, in_pack=True, token=event.token, submitted_at=job.attempt.opened_at
        )
    return _with_attempt(
        replace(job, held_in_queue=False),
        claim=event,
        handle=event.handle,
        restarts=event.restarts,
        missing_since=None,
        no_capacity=None,
        awaits_requeue=False,
    )


def _not_submitted(job: JobState, event: e.NotSubmitted) -> JobState:
    submission = job.submissions[event.token]
    clear = submission.clear_failures + (0 if event.rebuff is e.Rebuff.UNCLEAR else 1)
    return _with_submission(job, replace(submission, rebuff=event, clear_failures=clear))


def _ended(job: JobState, event: e.Ended) -> JobState:
    decision, ended = event.decision, job.attempt
    job = _with_attempt(job, end=event)
    if decision.state.finished:
        return replace(job, outcome=decision.state, hold=None, held_in_queue=False)
    attempt = Attempt(
        ended.number + 1,
        event.at,
        delay=timedelta(seconds=decision.delay_seconds),
        memory=decision.memory,
    )
    # Whatever the action, a packed member's next attempt goes to whichever pack has room.
    if decision.action in (Action.RESTART, Action.REQUEUE) and not ended.in_pack:
        attempt = replace(
            attempt,
            via=decision.action,
            token=ended.token,
            handle=ended.handle,
            restarts=ended.restarts + (1 if decision.action is Action.REQUEUE else 0),
            submitted_at=event.at,
            awaits_requeue=decision.action is Action.REQUEUE and not decision.done,
        )
    else:
        job = replace(job, held_in_queue=False)
    if decision.action is Action.HOLD:
        job = replace(job, hold=Hold(Actor.RULE, event.at, decision.rule))
    elif decision.state is State.HELD and not decision.done:
        job = replace(job, hold=job.hold or Hold(Actor.USER, event.at))
    return replace(job, attempts=(*job.attempts, attempt))


def _changed(job: JobState, event: e.Changed) -> JobState:
    changes = (
        replace(each, delivered=True) if each.state in event.newly_notified else each
        for each in job.changes
    )
    job = replace(job, revised=event.job, updates=(*job.updates, event), changes=tuple(changes))
    if event.now and job.state is State.RUNNING:
        return _with_attempt(job, interrupted=True)
    return _apply_updates(job)


def _apply_updates(job: JobState) -> JobState:
    """Give the pending updates to the current attempt, unless that attempt has been claimed."""
    if job.revised is None or job.finished or job.attempt.claim:
        return job
    attempt, updates = job.attempt, job.updates
    memory = None if any(each.sets_memory for each in updates) else attempt.memory
    job = _with_attempt(job, job=job.revised, updates=attempt.updates + updates, memory=memory)
    if attempt.token and any(each.reallocates for each in updates):
        job = _widened(job, NEW_RESOURCES)
    return replace(job, updates=())


def _widened(job: JobState, reason: str) -> JobState:
    """Turn the planned attempt into a resubmit, and note that in the last ending's decision."""
    *earlier, planned = job.attempts
    if planned.via is not Action.RESUBMIT and (last := earlier[-1]).end:
        note = f"{planned.via} became resubmit: {reason}"
        decision = last.end.decision.model_copy(update={"action": Action.RESUBMIT, "note": note})
        earlier[-1] = replace(last, end=last.end.model_copy(update={"decision": decision}))
    kept = {name: getattr(planned, name) for name in ("delay", "memory", "job", "updates")}
    planned = Attempt(planned.number, planned.opened_at, **kept)
    return replace(job, attempts=(*earlier, planned), held_in_queue=False)


def _noticed(job: JobState, event: e.Noticed) -> JobState:
    if event.cause is Cause.HELD:
        return replace(job, hold=Hold(event.actor or Actor.USER, event.at), held_in_queue=True)
    if event.cause is Cause.RELEASED:
        return replace(job, hold=None, held_in_queue=False)
    return _with_attempt(job, no_capacity=event.detail)


def _closed(
    job: JobState, event: e.Event, outcome: State, cause: Cause | None, note: str
) -> JobState:
    """Finish the job on an event other than an attempt's ending, and end the open attempt."""
    if job.attempt.end is None:
        end = e.Ended(
            at=event.at,
            nonce=event.nonce,
            attempt=job.attempt.number,
            ending=Ending(cause=cause, detail=note),
            decision=Decision(state=outcome),
            run_alive=job.attempt.claim is not None,
        )
        job = _with_attempt(job, end=end)
    return replace(job, outcome=outcome, note=note, hold=None, held_in_queue=False)


def _uploaded(upload: Upload, event: e.Uploading | e.Uploaded) -> Upload:
    if event.attempt > upload.attempt:
        upload = Upload(event.attempt)
    if event.attempt < upload.attempt or upload.done:
        return upload
    if isinstance(event, e.Uploading):
        return replace(upload, tries=upload.tries + 1, last=event)
    return replace(upload, last=event, error=event.error, done=event.error is None)


def _notified(change: StateChange, event: e.Notifying | e.Notified) -> StateChange:
    if change.number != event.change:
        return change
    if isinstance(event, e.Notifying):
        return replace(change, tries=change.tries + 1)
    return replace(change, delivered=change.delivered or event.error is None)
