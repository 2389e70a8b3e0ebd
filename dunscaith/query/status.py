"""Jobs as they stand now: the record, and what a pass would add to it. Changes nothing."""

from collections.abc import Sequence
from datetime import timedelta

from dunscaith.engine.context import Context
from dunscaith.engine.describe import NO_CAUSE, AttemptStatus, JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.engine.observe import observe
from dunscaith.engine.preload import how_started
from dunscaith.engine.queue import QueueView, ask_scheduler
from dunscaith.errors import readable
from dunscaith.node.protocol import LOG_NAME
from dunscaith.records.events import Cancelled, Ended
from dunscaith.records.record import Record
from dunscaith.records.result import read_result
from dunscaith.spec.duration import format_duration
from dunscaith.spec.words import State

LAST_LINES = 8


def present(host: Host, records: Sequence[Record]) -> list[JobStatus]:
    """The records must have been read, and cannot be written to afterwards."""
    views = ask_scheduler(host, [record for record in records if not record.state.finished])
    return [
        _present(Context(host, record, views.get(record.id, QueueView()))) for record in records
    ]


def present_in_full(host: Host, record: Record) -> JobStatus:
    """Adds what only the attempts' own files can say."""
    [status] = present(host, [record])
    attempts = []
    for attempt in status.attempts:
        if failure := attempt.failure:
            text = record.disk.tail(record.paths.directory / failure.log, 16 * 1024)
            lines = [line.rpartition("\r")[2] for line in text.replace("\r\n", "\n").split("\n")]
            last = tuple(filter(str.strip, lines))[-LAST_LINES:]
            failure = failure.model_copy(update={"last_lines": last})
        start, reason = how_started(record, record.state.attempts[attempt.number - 1])
        found = {"failure": failure, "warning": _warning(record, attempt)}
        attempts.append(attempt.model_copy(update={**found, "start": start, "cold_reason": reason}))
    update = {"attempts": tuple(attempts), "seconds_since_output": _silence(host, record)}
    since_opening = range(record.state.first_attempt, len(attempts) + 1)
    values, error = read_result(record.disk, record.paths, since_opening)
    return status.model_copy(update={**update, "result": values, "result_error": error})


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
    is_due = not (context.state.attempt.handle or context.record.is_waiting)
    if status.state is State.PENDING and is_due:
        pause = context.host.root.pause_file()
        update["next"] = f"nothing while {pause} exists" if pause else "the next pass submits it"
    return status.model_copy(update=update)


def _warning(record: Record, attempt: AttemptStatus) -> str:
    directory, mark = record.job.local_checkpoint, record.paths.attempt(attempt.number).unsaved
    if not directory or attempt.cause == NO_CAUSE or record.disk.modified(mark) is None:
        return ""
    return (
        f"attempt {attempt.number} did not save: nothing under {directory} changed after it was "
        "asked to stop. Add SaveOnStop or should_stop() from dunscaith.callbacks to the trainer, "
        "or have it save on the stop signal"
    )


def _silence(host: Host, record: Record) -> float | None:
    claim = record.state.attempt.claim
    if record.state.finished or claim is None:
        return None
    logs, disk = record.paths.attempt(claim.attempt).logs, record.disk
    names = filter(LOG_NAME.fullmatch, disk.names(logs))
    last = max([claim.at, *filter(None, (disk.modified(logs / name) for name in names))])
    return round(max((host.root.now() - last).total_seconds(), 0), 1)
