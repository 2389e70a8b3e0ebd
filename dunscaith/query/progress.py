"""Reports an unfinished job's progress: its estimated start, or its last output and save."""

from contextlib import suppress
from datetime import datetime, timedelta

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.engine.observing.checkpoint import last_change
from dunscaith.errors import DunscaithError
from dunscaith.node.protocol import LOG_NAME
from dunscaith.policy.fact import Fact
from dunscaith.query.log_end import last_line
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.words import State

# Slurm assumes that a job with no time limit runs for a year, and so estimates the start of the
# jobs behind it that far ahead.
FARTHEST_ESTIMATE = timedelta(days=180)


class Progress(Fact):
    """The fields of JobStatus that show an unfinished job's progress."""

    estimated_start: datetime | None = None
    seconds_left: float | None = None
    seconds_since_output: float | None = None
    last_line: str | None = None
    seconds_since_checkpoint: float | None = None


def progress(context: Context) -> Progress:
    record, state = context.record, context.state
    if state.state is State.PENDING:
        return Progress(estimated_start=_estimated_start(context))
    if state.finished or (claim := state.attempt.claim) is None:
        return Progress()
    job, now = record.job, context.now()
    limit = claim.deadline_at(context.run.end) if context.run else claim.deadline
    end = min(filter(None, (limit, job.expiry(state.opened_at))), default=None)
    saved = last_change(job.local_checkpoint, job.log_places) if job.local_checkpoint else None
    written, line = _last_output(record, claim)
    return Progress(
        seconds_left=_seconds(now, end),
        seconds_since_output=_seconds(written, now),
        last_line=line,
        seconds_since_checkpoint=_seconds(saved, now),
    )


def _estimated_start(context: Context) -> datetime | None:
    run = context.run
    if run and run.phase is Phase.PENDING and not run.blocked:
        with suppress(DunscaithError, OSError):
            start = context.scheduler.estimated_start(run.handle)
            return start if start and start < context.now() + FARTHEST_ESTIMATE else None
    return None


def _last_output(record: Record, claim: Claimed) -> tuple[datetime | None, str | None]:
    """Return when any task last wrote to its log, and the last line printed."""
    disk, directory = record.disk, record.paths.attempt(claim.attempt).logs
    try:
        logs = [directory / name for name in disk.names(directory) if LOG_NAME.fullmatch(name)]
        times = {log: disk.modified(log) or claim.at for log in sorted(logs)}
    except OSError:  # such as a logDir that this user cannot read
        return None, None
    lines = (last_line(disk, log) for log in sorted(times, key=times.__getitem__, reverse=True))
    return max([claim.at, *times.values()]), next(filter(None, lines), None)


def _seconds(start: datetime | None, end: datetime | None) -> float | None:
    return round(max((end - start).total_seconds(), 0), 1) if start and end else None
