"""Collect what `policy.lease` needs to say whether an attempt's tasks are dead."""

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
    """Return how much longer the tasks may live: zero if they are dead, None if unknown."""
    end = attempt.end
    if attempt.claim is None or (end and end.tasks_dead):
        return timedelta()
    run = context.view.run(attempt.handle, attempt.token)
    # Before the end is recorded, the answer goes into that event for good, so the queue is not
    # trusted to say that the run is gone.
    unsure = end is None or context.view.error is not None
    in_queue = unsure or (run is not None and _carries(run, attempt))
    # Leases count from the attempt's end only if the supervisor cannot renew them any more. One
    # that is cut off renews those on its own node until it can read of the end.
    is_silenced = end is not None and (not in_queue or end.ending.cause in SUPERVISOR_GONE)
    last_answer = context.record.readable_since(end) if end and is_silenced else None
    reports = read_reports(context.record, attempt.number)
    job = context.record.job_at(attempt.number)
    reported = len(reports.tasks) == job.task_count
    seen_dead = reported or (reports.supervisor is not None and reports.supervisor.tasks_dead)
    # Only an heir's report tells of the other nodes too, since no lease outlasts an heir's.
    heirs = (task for task in reports.tasks if task.orphaned and task.binding)
    given_up = first_filed(context.record, attempt.number, heirs)
    tasks = Tasks(seen_dead, in_queue, last_answer, given_up)
    return time_to_live(tasks, job.policy, context.now())


def _carries(run: Run, attempt: Attempt) -> bool:
    """Tell whether this run can still hold the attempt's tasks.

    A job that is being requeued shows its new restart count while the old run's tasks still save.
    """
    if run.phase is Phase.ENDING:
        return run.restarts - attempt.restarts in (0, 1)
    return run.restarts == attempt.restarts and run.phase not in (Phase.ENDED, Phase.PENDING)
