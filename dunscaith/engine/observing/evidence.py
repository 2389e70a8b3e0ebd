"""Collect what the scheduler, the end reports and the logs say of the current attempt."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from enum import IntEnum
from pathlib import Path

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.engine.observing.notes import note_on
from dunscaith.engine.observing.stop_race import base_evidence, is_overtaken
from dunscaith.engine.observing.takeover import ended_by_first_node, has_successor_left
from dunscaith.policy.evidence import Evidence, Outcome, Sign, TaskReport
from dunscaith.records.record import Record
from dunscaith.records.reports import Reports, first_filed, read_reports
from dunscaith.records.training import read_counts
from dunscaith.spec.words import Cause

LOG_TAIL = 64 * 1024
# A supervisor that is alive has reported, and heard from the scheduler, within this time. Without
# a lease it does not notice a silent shim by itself, and has first to come upon its report.
SUPERVISOR_LAG = timedelta(seconds=5)
UNLEASED_LAG = timedelta(seconds=15)
# An heir waits only this long if the supervisor has not even written down which nodes it has lost.
HEIRS_LAG = timedelta(seconds=1.5)


class Supervisor(IntEnum):
    """What another process can tell of an attempt's supervisor, from the best to the worst."""

    PRESENT = 0
    # A shim has given it up, so lately that it may still report.
    SILENT = 1
    GONE = 2


def gather(context: Context) -> Evidence:
    """Collect the evidence from which `policy.classify` names the attempt's cause."""
    attempt, job, run, record = context.state.attempt, context.job, context.run, context.record
    claim, paths = attempt.claim, record.paths.attempt(attempt.number)
    restarts = attempt.restarts - attempt.awaits_requeue
    past = context.view.past_run(attempt.handle, attempt.token, restarts)
    reports = read_reports(record, attempt.number) if claim else Reports()
    findings = reports.supervisor or reports.interim

    adapter, submission = context.host.adapter(job.adapter), context.state.submission
    batch_log = record.paths.attempt(submission.attempt).batch_log if submission else None
    if job.member and claim and attempt.in_pack:
        batch_log = record.sibling(job.member.sweep).paths.pack(claim.token).batch_log
    batch_text = _tail(record, batch_log) if batch_log else ""
    job_id = attempt.handle.id if attempt.handle else ""
    batch_signs, batch_output = adapter.read_batch_log(batch_text, job_id, restarts)
    step_signs, step_output = adapter.read_step_log(_tail(record, paths.step_log))
    signs = (
        *_queue_signs(context, restarts),
        *(sign for sign in (past.signs if past else ()) if sign.attempt in (None, attempt.number)),
        *(findings.signs if findings else ()),
        *batch_signs,
        *step_signs,
    )
    this_run = run if run and run.restarts == restarts else past
    if not claim and this_run and this_run.nodes and any(s.cause is Cause.CANCELLED for s in signs):
        signs += context.scheduler.launch_signs(this_run)
    signs += ended_by_first_node(context, this_run)
    later_runs = [*filter(None, [run]), *context.view.past]
    found = replace(
        base_evidence(job, claim),
        tasks=reports.tasks,
        supervisor=reports.supervisor,
        interim=reports.interim,
        note=None if reports.supervisor else note_on(context.view, attempt.number),
        signs=tuple(dict.fromkeys(signs)),
        done_file=has_done_file(record, attempt.number),
        stop_file=paths.stop_file.name in (names := record.listing(paths.directory)),
        saved_step=_saved_step(record, attempt.number) if findings and findings.warned_at else None,
        chained=paths.chained.name in names,
        started_over=_started_over(record, paths.started_over, names),
        final_state=this_run.state if this_run and this_run.phase is Phase.ENDED else None,
        in_queue=run is not None and run.restarts == restarts,
        restarted=any(r.handle == attempt.handle and r.restarts > restarts for r in later_runs),
        supervisor_lost=_runs_on(context) and _contact(context, reports) is Supervisor.GONE,
        launch_output=step_output if claim else batch_output,
        launch_log=str(batch_log),
    )
    return replace(found, overtaken=is_overtaken(context, found, this_run))


def _saved_step(record: Record, attempt: int) -> int | None:
    latest = read_counts(record, attempt).latest
    return latest.saved if latest and latest.saved == latest.last else None


def has_done_file(record: Record, attempt: int) -> bool:
    paths = record.paths.attempt(attempt)
    names = record.listing(paths.directory)
    return any(paths.done_file(part.role).name in names for part in record.job.parts)


def check_supervisor(context: Context) -> Supervisor:
    """Find out whether a supervisor will still end an attempt that the scheduler shows running."""
    if not _runs_on(context):
        return Supervisor.PRESENT
    reports = read_reports(context.record, context.state.attempt.number)
    # A supervisor that is alive ends the attempt on reading of one failure, or of the last exit.
    all_over = len(reports.tasks) == context.job.task_count
    ends = [task for task in reports.tasks if all_over or task.outcome is not Outcome.EXITED_ZERO]
    contact = _contact(context, reports)
    if contact is Supervisor.GONE or has_successor_left(context):
        return Supervisor.GONE
    return max(contact, _after_silence(context, reports, _first_orphan(context, ends)))


def _orphaned_at(context: Context, tasks: Iterable[TaskReport]) -> datetime | None:
    """Return when a shim first lost the supervisor, leaving out tasks that ended by themselves."""
    leased = context.job.policy.leased
    return _first_orphan(context, (task for task in tasks if not task.is_own_doing(leased)))


def _first_orphan(context: Context, tasks: Iterable[TaskReport]) -> datetime | None:
    """Return when the first of these reports was filed by a shim that had lost the supervisor."""
    orphans = (task for task in tasks if task.orphaned)
    return first_filed(context.record, context.state.attempt.number, orphans)


def _runs_on(context: Context) -> bool:
    """Tell whether the claimed attempt's job is running, and the caller has not seen it end."""
    attempt, run = context.state.attempt, context.run
    if attempt.claim is None or context.is_witness or run is None:
        return False
    return run.phase is Phase.RUNNING and run.restarts == attempt.restarts


def _contact(context: Context, reports: Reports) -> Supervisor:
    """Find out whether the supervisor, or its node, has been lost."""
    claim, run = context.state.attempt.claim, context.run
    if claim and run and run.nodes and claim.supervisor_node not in run.nodes:
        return Supervisor.GONE
    if claim and claim.supervisor_node in context.caller.silent_nodes:
        return Supervisor.GONE
    if reports.supervisor is None and has_successor_left(context):
        return Supervisor.GONE
    return _after_silence(context, reports, _orphaned_at(context, reports.tasks))


def _after_silence(context: Context, reports: Reports, since: datetime | None) -> Supervisor:
    """Judge a supervisor that a shim gave up at `since`. One that is alive reports within a lag."""
    if since is None:
        return Supervisor.PRESENT
    since = max(since, reports.supervisor.at) if reports.supervisor else since
    lag = SUPERVISOR_LAG if context.job.policy.leased else UNLEASED_LAG
    if context.is_heir and not (reports.supervisor or (reports.interim and reports.interim.lost)):
        lag = HEIRS_LAG
    return Supervisor.GONE if context.now() - since >= lag else Supervisor.SILENT


def _started_over(record: Record, mark: Path, names: Collection[str]) -> str:
    return (record.disk.tail(mark, 2000) or "it has started over") if mark.name in names else ""


def _tail(record: Record, log: Path) -> str:
    if log.name not in record.listing(log.parent):
        return ""
    try:
        return record.disk.last_bytes(log, LOG_TAIL).decode(errors="replace")
    except PermissionError:
        return ""


def _queue_signs(context: Context, restarts: int) -> Iterator[Sign]:
    """Yield the signs that the queue shows of the run with this restart count."""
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
