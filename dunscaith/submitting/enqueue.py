"""Submits a job that has been opened, and waits until the scheduler has it."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from dunscaith.adapter import Phase, Rebuff, Size
from dunscaith.engine.advance import advance
from dunscaith.engine.backoff import backoff, tries
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView
from dunscaith.engine.queueing.follow_up_size import SIZE_NAMES, least_size
from dunscaith.engine.queueing.requeue import fall_back_on_requeue
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import BadInputError, DunscaithError, SchedulerError, readable
from dunscaith.policy.custody import Custodian, Duty, custodian
from dunscaith.policy.decide import Decision
from dunscaith.policy.evidence import Ending
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.records.events import Ended
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.root import Root
from dunscaith.records.site import Finding, Topic, remember, remember_signals
from dunscaith.spec.words import Cause, State
from dunscaith.submitting.checks import CHEAPER, SAME_JOB
from dunscaith.submitting.plan import Plan

# Passes in a row without an answer, after which an unclear submission is left to later passes.
MOST_FAILED_PASSES = 3
# Seconds between two passes.
POLL_INTERVAL = 5


def approve(
    root: Root, plan: Plan, unenforced: Collection[int] = (), unverified: Collection[int] = ()
) -> None:
    """Raise if a plan must not be submitted. Otherwise make its checkpoint's directory.

    This is the last step before a job is recorded.
    """
    plan.approve(unenforced, unverified)
    refuse_if_paused(root)
    remember_signals(root, plan.job.cluster, plan.signals_every_process)
    if (checkpoint := plan.job.checkpoint) and checkpoint.startswith("/"):
        # Each node tries again, and reports a failure as the attempt's.
        with suppress(OSError):
            os.makedirs(checkpoint, exist_ok=True)


def refuse_if_paused(root: Root) -> None:
    if pause := root.pause_file():
        raise DunscaithError(f"nothing is submitted while {pause} exists")


def queue(host: Host, record: Record) -> str | None:
    """Return once the scheduler has the job, with a warning if the job may never start.

    Raise if the scheduler has not taken the job, or if that cannot be told. The error has a
    `job_id` if the job lives on.
    """
    try:
        return None if record.state.finished else _queue(host, record)
    except (DunscaithError, OSError) as cause:
        error = readable(cause)
        error.job_id = None if record.state.outcome is State.FAILED else record.id
        raise error from None


def _queue(host: Host, record: Record) -> str | None:
    if record.state.version == 1:
        # A new job has nothing in the queue to look for.
        with suppress(OutrunError):
            advance(Context(host, record, QueueView(), view_is_current=False))
    failures, pause = 0, 0
    while not (record.state.finished or record.state.last_handle):
        refuse_if_paused(host.root)
        host.sleep(pause)
        [result] = reconcile(host, [record], Caller(notify_timeout=0))
        failures, pause = (failures + 1 if result.error else 0), POLL_INTERVAL
        if result.error and failures == MOST_FAILED_PASSES:
            raise type(result.error)(
                f"{result.error}\njob {record.id} is recorded and may be queued; do not submit it "
                f"again: `dunscaith wait {record.id}` finds out and carries on"
            )
    _refuse_if_not_queued(record)
    # A job that `--key` has found in a later attempt is for its rules to judge.
    warning = _refuse_if_shortfall(host, record) if len(record.state.since_opening) == 1 else None
    _secure_follow_up(host, record)
    if not record.job.queue:
        _await_start(host, record)
    return warning


def _lacks_follow_up(host: Host, record: Record) -> bool:
    job, state = record.job, record.state
    site = replace(job.site(), has_watcher=host.root.has_watcher(job.cluster))
    if site.has_watcher or host.root.pause_file() or job.same_job or state.is_followed:
        return False
    # A follow-up job that only deliveries need can wait for the supervisor's first pass.
    owed = job.duties(is_finished=state.finished) & Duty.RECOVER
    return custodian(owed, site) is Custodian.FOLLOW_UP


def _secure_follow_up(host: Host, record: Record) -> None:
    """Retry a follow-up job that a transient error has kept out of the queue."""
    for _ in tries(host):
        last = next(reversed(record.state.follow_ups), None)
        is_refused = last and last.is_refused
        if is_refused or host.submit_limits.get(record.id) or not _lacks_follow_up(host, record):
            return
        reconcile(host, [record], Caller(leaving=True, notify_timeout=0))


def follow_up_warning(host: Host, record: Record) -> str | None:
    """Return a warning about a new job's follow-up job that `checks` could not foresee."""
    job, last = record.job, next(reversed(record.state.follow_ups), None)
    if record.state.finished or not (last or job.same_job or _lacks_follow_up(host, record)):
        return None
    if last and last.handle:
        need = least_size(host.root, job, host.scheduler(record))
        if need.size <= Size.SMALL or need.whole_nodes:
            return None
        size = SIZE_NAMES[Size(need.size)]
        return f"a follow-up job has to ask for {size}: {need.trouble}. {CHEAPER}"
    why = "the settings allow none" if job.same_job else "the record root or the scheduler failed"
    why = last.rebuff.message if last and last.rebuff else why
    missing = f"no follow-up job is queued yet to see the first node fail: {why}"
    if Duty.RECOVER not in job.duties():
        return missing
    refusal = fall_back_on_requeue(Context(host, record, QueueView()))
    if job.same_job:
        remember(host.root, job.cluster, Finding(topic=Topic.REQUEUE, trouble=refusal or ""))
    if refusal:
        return f"{missing}; nor can the job be requeued: {refusal}; {WATCHER_REMEDY}"
    return None if job.same_job else f"{missing}; so {SAME_JOB}"


def _refuse_if_shortfall(host: Host, record: Record) -> str | None:
    """Fail a queued job that a limit of the site would keep pending for ever, and raise.

    Only a job that the scheduler has accepted shows which limits apply. If the shortfall is not
    certain, return a warning instead.
    """
    attempt, scheduler, shortfall = record.state.attempt, host.scheduler(record), None
    with suppress(SchedulerError):
        if attempt.handle and not (attempt.claim or attempt.end):
            shortfall = scheduler.shortfall(attempt.handle)
    if not (shortfall and shortfall.is_certain):
        return f"the job may never start: {shortfall.reason}" if shortfall else None
    ending = Ending(cause=Cause.NO_CAPACITY, detail=shortfall.reason)
    decision = Decision(state=State.FAILED, note="it could never start")
    while not record.append(Ended(attempt=attempt.number, ending=ending, decision=decision)):
        if record.state.attempt != attempt:
            return None  # a pass has recorded something newer
    reconcile(host, [record], Caller(notify_timeout=0))
    raise BadInputError(
        f"the job could never start: {shortfall.reason}; ask for that much, or choose another qos "
        "or partition"
    )


def _await_start(host: Host, record: Record) -> None:
    """Wait for a job with `queue: false` to start. Raise if it fails for lack of capacity."""
    intervals = backoff(0.75, POLL_INTERVAL)
    while (first := record.state.since_opening[0]).end is None and not record.state.hold:
        [result] = reconcile(host, [record], Caller(notify_timeout=0))
        if result.error:
            raise result.error
        if result.context and (run := result.context.run) and run.phase is not Phase.PENDING:
            return
        if record.state.since_opening[0].end is None:
            host.sleep(next(intervals))
    if first.end and first.end.ending.cause is Cause.NO_CAPACITY and record.state.finished:
        raise DunscaithError(f"no-capacity: {first.end.ending.detail}")


def _refuse_if_not_queued(record: Record) -> None:
    state = record.state
    if state.last_handle:
        return
    rebuff = state.submission.rebuff if state.submission else None
    if state.state is State.FAILED and rebuff:
        kind = SchedulerError if rebuff.rebuff is Rebuff.BUSY else DunscaithError
        raise kind(f"the job was not queued: {rebuff.message}")
    raise DunscaithError(f"job {record.id} is {state.state}: {state.note}")
