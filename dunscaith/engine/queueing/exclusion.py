"""Choose the nodes that a Slurm job excludes, and keep that choice current while it is pending."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dunscaith.adapter import Phase, Request
from dunscaith.engine.context import Context
from dunscaith.engine.observing.bad_nodes import find_bad_nodes
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.engine.request import build_request
from dunscaith.errors import DunscaithError, SchedulerError
from dunscaith.policy.nodes import BadNodes, shape
from dunscaith.records.events import Intended
from dunscaith.records.record import Record

# Seconds for which a choice serves all pending jobs of one shape, such as a sweep's members.
CHOICE_LIFETIME = 30
# Seconds that a job which has met a fault spends on the root's other pending jobs.
OTHERS_TIMEOUT = 10
# Stands for a job's excluded nodes while they are being changed.
UNKNOWN = "?"


def choose_exclusion(
    context: Context, bad: BadNodes, count: int, spares: int = 0
) -> tuple[tuple[str, ...], int]:
    """Return the nodes to exclude from an allocation of `count`, and the spares to ask for.

    The scheduler has the last word on faulty nodes, since only it knows all that the job asks for.
    """
    job, scheduler = context.job, context.scheduler
    exclude, fewer = shape(scheduler.usable_nodes(_request(context, 0)), count, spares, bad)
    spares = fewer if bad.broken or bad.suspect else spares

    def is_refused(nodes: list[str]) -> bool:
        trial = _request(context, count + spares - job.nodes, nodes)
        return scheduler.dry_run(trial).refusal is not None

    if {*exclude} & {*bad.faulty} and is_refused(exclude) and not is_refused([]):
        exclude = exclude[:1] if exclude[1:] and not is_refused(exclude[:1]) else []
    return tuple(exclude), spares


def node_to_leave(context: Context, bad: BadNodes, good_here: int) -> str | None:
    """Return a faulty node of this allocation, if a new one could have a good node in its place."""
    job, run = context.job, context.run
    if not (here := [node for node in bad.faulty if run and node in run.nodes]):
        return None
    with suppress(SchedulerError):
        usable = context.scheduler.usable_nodes(_request(context, 0))
        if len({*usable} - {*bad.faulty}) > good_here:
            exclude, _ = choose_exclusion(context, bad, job.nodes, job.resilience.spare_nodes)
            return next((node for node in here if node in exclude), None)
    return None


def excluded_nodes(record: Record) -> tuple[str, ...]:
    """Return the nodes that the current attempt's job has been told to do without."""
    if (submission := record.state.submission) is None:
        return ()
    text = record.disk.tail(record.paths.excluded(submission.token), 1 << 16)
    return tuple(text.split()) if text else submission.intent.exclude


def amend(context: Context, exclude: tuple[str, ...]) -> None:
    """Give the attempt's pending job these excluded nodes, and any memory that it has grown to."""
    record, attempt = context.record, context.state.attempt
    if not (attempt.handle and attempt.token):
        return
    request, mark = _request(context, 0, exclude), record.paths.excluded(attempt.token)
    if request.memory == context.job.memory:
        request = replace(request, memory=None)
    record.disk.write_cache(mark, UNKNOWN.encode())
    context.scheduler.amend(attempt.handle, request)
    record.disk.write_cache(mark, f"{' '.join(exclude)}\n".encode())


def follow_the_list(context: Context) -> None:
    """Have a pending job exclude the faulty nodes that it can do without now, and no others."""
    host, job, submission = context.host, context.job, context.state.submission
    if submission is None or (submission.clear_failures and not submission.intent.exclude):
        return  # sbatch may have refused it with them
    with suppress(DunscaithError, OSError):
        bad, now = find_bad_nodes(context), {*excluded_nodes(context.record)}
        if not (bad.faulty or now - {*bad.broken, *bad.suspect}):
            return
        count = job.nodes + submission.intent.spare_nodes
        needs = [(p.options, p.gpus_per_node, p.workers_per_node, p.memory) for p in job.parts]
        key = repr((job.cluster, needs, count, bad))
        made_at, exclude = host.exclusions.get(key, (None, ()))
        if made_at is None or host.monotonic() - made_at > CHOICE_LIFETIME:
            exclude, _ = choose_exclusion(context, bad, count)
            host.exclusions[key] = host.monotonic(), exclude
        if {*exclude} != now:
            amend(context, exclude)


def warn_pending_jobs(context: Context) -> None:
    """Have the root's other pending jobs exclude a node, before this job sets it free."""
    host, root = context.host, context.host.root
    deadline = host.monotonic() + OTHERS_TIMEOUT
    for job_id, view in sorted(ask_scheduler(host, [context.record]).items()):
        if job_id == context.job.id or all(run.phase is not Phase.PENDING for run in view.runs):
            continue
        with suppress(DunscaithError, OSError):
            other = Context(host, root.record(job_id), view, context.caller)
            if other.record.refresh().attempts and is_pending(other):
                follow_the_list(other)
        if host.monotonic() > deadline:
            return


def is_pending(context: Context) -> bool:
    run = context.run
    return not context.state.finished and run is not None and run.phase is Phase.PENDING


def _request(context: Context, spares: int, exclude: Sequence[str] = ()) -> Request:
    token = context.state.attempt.token or f"{context.job.id}-0"
    intent = Intended(token=token, spare_nodes=spares, exclude=tuple(exclude))
    return build_request(context.job, context.state, intent, context.host.root.paths)
