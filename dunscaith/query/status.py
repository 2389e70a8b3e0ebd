"""Shows the current status of jobs: the record, plus what a pass would add. Writes nothing."""

import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path

from dunscaith.engine.context import Context
from dunscaith.engine.describe import NO_CAUSE, AttemptStatus, JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.engine.observing.observe import observe
from dunscaith.engine.queue_view import QueueView, ask_scheduler
from dunscaith.engine.queueing.exclusion import excluded_nodes
from dunscaith.errors import readable
from dunscaith.policy.faults import believed
from dunscaith.query.log_end import last_words
from dunscaith.query.progress import progress
from dunscaith.query.remedy import remedy_command
from dunscaith.query.steps import with_steps
from dunscaith.query.usage import with_usage
from dunscaith.records.events import Cancelled, Ended
from dunscaith.records.faults import read_faults
from dunscaith.records.record import Record
from dunscaith.records.result import read_result
from dunscaith.spec.duration import format_duration
from dunscaith.spec.words import State

LAST_LINES = 8


def present(host: Host, records: Sequence[Record]) -> list[JobStatus]:
    """Return the current status of jobs whose records have been read.

    What the queue shows is folded into the records in memory, so they must not be written to
    afterwards.
    """
    return [_present(context) for context in _contexts(host, records)]


def present_in_full(host: Host, record: Record) -> JobStatus:
    """Return a job's status with the details from its attempts' files and from the scheduler."""
    [context] = _contexts(host, [record])
    status, attempts = _present(context), []
    for attempt in status.attempts:
        if failure := attempt.failure:
            log = Path(os.path.realpath(failure.log) if record.job.log_dir else failure.log)
            last = tuple(islice(last_words(record.disk, log), LAST_LINES))[::-1]
            failure = failure.model_copy(update={"log": str(log), "last_lines": last})
        start, reason = _how_started(record, attempt.number)
        found = {"failure": failure, "warning": _unsaved_warning(record, attempt)}
        attempts.append(attempt.model_copy(update={**found, "start": start, "cold_reason": reason}))
    update = {"attempts": tuple(attempts), "remedy": remedy_command(context)}
    status = status.model_copy(update={"left_out": _left_out(context)})
    since_opening = range(record.state.first_attempt, len(attempts) + 1)
    has_file = bool(record.job.launch.result_file)
    values, error = read_result(record.disk, record.paths, since_opening, has_file)
    result = {"result": values, "result_error": error}
    status = status.model_copy(update={**update, **result, **dict(progress(context))})
    return with_usage(record, with_steps(record, status, context.now()))


def _contexts(host: Host, records: Sequence[Record]) -> Iterator[Context]:
    views = ask_scheduler(host, [record for record in records if not record.state.finished])
    return (Context(host, record, views.get(record.id, QueueView())) for record in records)


def _present(context: Context) -> JobStatus:
    updated, warning = context.state.updated_at, ""
    try:
        while event := observe(context):
            context.record.suppose(event)
            if isinstance(event, Ended | Cancelled) or context.state.attempt.missing_since:
                warning = "this is not in the record yet; `dunscaith reconcile` acts on it"
                break
    except Exception as error:
        context.view.error = readable(error)
    if context.view.error and updated:
        age = format_duration(
            timedelta(seconds=int(max((context.now() - updated).total_seconds(), 0)))
        )
        warning = f"this is the record as of {age} ago: {context.view.error}"
    status = describe(context.record, context.state, context.now(), context.run)
    update: dict[str, object] = {"warning": warning, "updated": updated}
    is_due = not (
        context.state.attempt.handle or context.record.is_waiting or context.job.is_packed
    )
    if status.state is State.PENDING and is_due:
        pause = context.host.root.pause_file()
        update["next"] = (
            f"nothing while {pause} exists" if pause else "`dunscaith reconcile` submits it"
        )
    return status.model_copy(update=update)


def _how_started(record: Record, attempt: int) -> tuple[str | None, str]:
    if not record.job_at(attempt).resilience.preload:
        return None, ""
    from dunscaith.engine.observing.warm_start import how_started  # which reads commands

    return how_started(record, record.state.attempts[attempt - 1])


def _left_out(context: Context) -> tuple[str, ...]:
    """Say why the job has excluded each faulty node, or keeps it only as a spare."""
    nodes, run, claim = {*excluded_nodes(context.record)}, context.run, context.state.attempt.claim
    nodes |= {*run.nodes} - {*claim.nodes} if run and claim else set()
    faults = believed(read_faults(context.host.root, context.job.cluster))
    latest = {each.node: each for each in reversed(faults) if each.node in nodes}
    return tuple(
        f"{node}, where job {each.job} met {each.symptom.error} at {each.at:%F %R} UTC"
        for node, each in sorted(latest.items())
    )


def _unsaved_warning(record: Record, attempt: AttemptStatus) -> str:
    directory, mark = record.job.local_checkpoint, record.paths.attempt(attempt.number).unsaved
    if not directory or attempt.cause == NO_CAUSE or record.disk.modified(mark) is None:
        return ""
    return (
        f"attempt {attempt.number} did not save: no save appeared under {directory} after it was "
        "asked to stop. Add should_stop() from dunscaith.callbacks to the trainer's loop, "
        "or have it save on the stop signal"
    )
