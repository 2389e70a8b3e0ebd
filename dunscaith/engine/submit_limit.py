"""Find out whether a process on a compute node may submit a job, and make room for one.

Some sites allow no sbatch on compute nodes, and others only so many jobs for each user.
"""

from contextlib import suppress

from dunscaith.adapter import Phase
from dunscaith.engine.backoff import tries
from dunscaith.engine.context import Context
from dunscaith.engine.request import first_request
from dunscaith.errors import SchedulerError
from dunscaith.policy.custody import FORBIDDEN, SubmitLimit


def current_limit(context: Context) -> SubmitLimit | None:
    """Return the limit that keeps a caller on a compute node from submitting, if there is one.

    The scheduler is asked once in a pass at most, and never again about a permanent limit.
    """
    if not context.caller.on_compute:
        return None
    if not context.job.submit_from_compute:
        return FORBIDDEN
    if context.job.id in context.host.submit_limits:
        if (known := context.known_limit) and not known.is_count:
            return known
        # A job that is ending counts against no limit, and has no time for a question.
        own = (each for each in context.view.runs if each.handle == context.caller.own)
        if (run := next(own, context.run)) and run.phase is Phase.ENDING:
            return None
    return context.known_limit if context.has_asked_limit else ask_limit(context)


def ask_limit(context: Context) -> SubmitLimit | None:
    """Ask the scheduler for this host's submit limit. With no answer, return the last one known.

    A single refusal can be a transient error, so a permanent limit has to be seen twice.
    """
    job, host, scheduler = context.job, context.host, context.scheduler
    context.has_asked_limit, was_refused = True, False
    for _ in tries(host):
        with suppress(SchedulerError):
            limit = scheduler.submit_limit(first_request(job, host.root.paths))
            if limit is None or limit.is_count or was_refused:
                host.submit_limits[job.id] = limit
                break
            was_refused = True
    return context.known_limit


def make_room(context: Context, limit: SubmitLimit) -> bool:
    """Cancel the job that the caller runs in, to get under a limit on the number of jobs.

    Return whether there is room now. The caller's process lives long enough to submit one job.
    """
    host, own = context.host, context.caller.own
    if not limit.is_count or own is None or context.is_watched:
        return False
    if host.made_room_for not in (None, context.job.id):
        return False
    host.made_room_for = context.job.id  # first, since a call that fails may have worked
    context.scheduler.cancel(own)
    limits = host.submit_limits  # the place is free for whichever job comes first
    limits |= {job_id: None for job_id, each in limits.items() if each and each.is_count}
    return True


def reason_to_requeue(context: Context) -> str | None:
    """Return why the next attempt has to be a requeue of the present job, in place of a new job.

    With a watcher there is no such reason, since its next pass submits from a login node.
    """
    run = None if context.job.is_packed else context.run
    if not context.caller.on_compute or run is None or run.holder or context.state.hold:
        return None
    if context.is_watched or context.host.root.pause_file():
        return None
    return limit.reason if (limit := current_limit(context)) else None
