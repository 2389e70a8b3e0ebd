"""Collects what the scheduler, the end reports and the logs say of the current attempt."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.policy.evidence import Evidence, Sign, SupervisorReport, TaskReport
from dunscaith.spec.words import Cause

LOG_TAIL = 64 * 1024
# A supervisor that is alive has reported, and heard from the scheduler, within this time.
SUPERVISOR_LAG = timedelta(seconds=5)


def gather(context: Context) -> Evidence:
    attempt, job, run = context.state.attempt, context.job, context.run
    claim, paths = attempt.claim, context.record.paths.attempt(attempt.number)
    restarts = attempt.restarts - attempt.awaits_requeue
    past = context.view.past_run(attempt.handle, attempt.token, restarts)
    summary, tasks = context.record.reports(attempt.number) if claim else (None, ())

    adapter, disk = context.host.adapter(job.adapter), context.record.disk
    submission = context.state.submission
    batch_log = context.record.paths.attempt(submission.attempt).batch_log if submission else None
    batch_text = disk.tail(batch_log, LOG_TAIL) if batch_log else ""
    job_id = attempt.handle.id if attempt.handle else ""
    batch_signs, batch_output = adapter.read_batch_log(batch_text, job_id, restarts)
    step_signs, step_output = adapter.read_step_log(disk.tail(paths.step_log, LOG_TAIL))
    signs = (
        *_queue_signs(context, restarts),
        *(sign for sign in (past.signs if past else ()) if sign.attempt in (None, attempt.number)),
        *(summary.signs if summary else ()),
        *batch_signs,
        *step_signs,
    )
    this_run = run if run and run.restarts == restarts else past
    if not claim and this_run and this_run.nodes and any(s.cause is Cause.CANCELLED for s in signs):
        signs += context.scheduler.launch_signs(this_run)
    later_runs = [*filter(None, [run]), *context.view.past]
    return Evidence(
        nodes=claim.nodes if claim else (),
        supervisor_node=claim.supervisor_node if claim else "",
        task_count=job.task_count,
        tasks=tasks,
        supervisor=summary,
        signs=tuple(dict.fromkeys(signs)),
        done_file=any(disk.modified(paths.done_file(part.role)) for part in context.job.parts),
        final_state=this_run.state if this_run and this_run.phase is Phase.ENDED else None,
        in_queue=run is not None and run.restarts == restarts,
        restarted=any(r.handle == attempt.handle and r.restarts > restarts for r in later_runs),
        supervisor_lost=is_deserted(context),
        launch_output=step_output if claim else batch_output,
        launch_log=str(batch_log),
    )


def is_deserted(context: Context) -> bool:
    """Whether the attempt has lost its supervisor, although the scheduler's job may run on."""
    attempt, run = context.state.attempt, context.run
    if attempt.claim is None or context.is_witness:
        return False
    if run and run.phase is Phase.RUNNING and run.restarts == attempt.restarts:
        if run.nodes and attempt.claim.supervisor_node not in run.nodes:
            return True
        return is_orphaned(context)
    return False


def is_orphaned(context: Context) -> bool:
    """Whether a shim gave the supervisor up a while ago, and the supervisor has not got through."""
    summary, tasks = context.record.reports(context.state.attempt.number)
    since = _orphaned_since(context, summary, tasks)
    if since is None:
        return False
    context.unsettled = True
    return context.now() - since >= SUPERVISOR_LAG


def _orphaned_since(
    context: Context, summary: SupervisorReport | None, tasks: tuple[TaskReport, ...]
) -> datetime | None:
    paths = context.record.paths.attempt(context.state.attempt.number)
    written = (context.record.disk.modified(paths.task_report(t.task)) for t in tasks if t.orphaned)
    since = min(filter(None, written), default=None)
    return max(since, summary.at) if since and summary else since


def _queue_signs(context: Context, restarts: int) -> Iterator[Sign]:
    run, claim = context.run, context.state.attempt.claim
    if run and run.restarts == restarts + 1:
        yield from run.earlier_signs
    if run is None or run.restarts != restarts:
        return
    yield from run.signs
    if claim and run.phase is Phase.RUNNING and run.nodes:
        for node in (node for node in claim.nodes if node not in run.nodes):
            detail = f"the scheduler took {node} out of the allocation"
            yield Sign(cause=Cause.NODE_LOST, detail=detail, node=node)
