"""Collects what `policy.lease` needs to say whether an attempt's tasks are dead."""

from datetime import timedelta

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.policy.lease import Tasks, time_to_live
from dunscaith.records.reports import first_filed, read_reports
from dunscaith.records.state import Attempt
from dunscaith.spec.words import Cause

# With these causes the supervisor answers nobody, whatever the queue still shows.
SUPERVISOR_GONE = (Cause.NODE_LOST, Cause.UNKNOWN)


def alive_for(context: Context, attempt: Attempt) -> timedelta | None:
    """Zero when its tasks are dead, and None when only more evidence can tell."""
    end = attempt.end
    if attempt.claim is None or (end and end.tasks_dead):
        return timedelta()
    run = context.view.run(attempt.handle, attempt.token)
    # An ending keeps its answer for ever, so that must not rest on one look at the queue.
    unsure = end is None or context.view.error is not None
    in_queue = unsure or (run is not None and _carries(run, attempt))
    # A supervisor that one shim has given up may have answered the others, unless that is an heir.
    # One that is cut off answers its own node's shims until it can read of the end.
    is_silenced = end is not None and (not in_queue or end.ending.cause in SUPERVISOR_GONE)
    last_answer = context.record.readable_since(end) if end and is_silenced else None
    reports = read_reports(context.record, attempt.number)
    job = context.record.job_at(attempt.number)
    reported = len(reports.tasks) == job.task_count
    seen_dead = reported or (reports.supervisor is not None and reports.supervisor.tasks_dead)
    heirs = (task for task in reports.tasks if task.orphaned and task.binding)
    given_up = first_filed(context.record, attempt.number, heirs)
    tasks = Tasks(seen_dead, in_queue, last_answer, given_up)
    return time_to_live(tasks, job.policy, context.now())


def _carries(run: Run, attempt: Attempt) -> bool:
    """A job that is being requeued has its new count while the old run's tasks still save."""
    if run.phase is Phase.ENDING:
        return run.restarts - attempt.restarts in (0, 1)
    return run.restarts == attempt.restarts and run.phase not in (Phase.ENDED, Phase.PENDING)
