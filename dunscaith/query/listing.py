"""Lists the jobs of one or more roots, starting with the jobs that need attention."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from heapq import merge
from typing import TYPE_CHECKING, NamedTuple

from dunscaith.adapter import Phase
from dunscaith.engine.describe import NO_CAUSE
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, NewerFormatError, readable
from dunscaith.frozen import frozen
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.summary import DAMAGED, NEWER, UNREADABLE, Summary, read_summary, summarise
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import State

if TYPE_CHECKING:
    from dunscaith.query.attention import Trouble


class Row(NamedTuple):
    """One job or sweep in a list. The fields are the keys of `list --json`."""

    id: str
    root: str
    name: str = ""
    state: str = DAMAGED
    cause: str = NO_CAUSE
    attempt: int = 0
    created: str | None = None
    updated: str | None = None
    warning: str = ""
    # For a sweep, the number of members in each state.
    counts: dict[str, int] | None = None
    # For a job that has not finished, if the hooks have seen its steps.
    step: int | None = None
    total_steps: int | None = None
    # Whether it needs a person, and if so a line that says why, and the log that has more.
    attention: bool = False
    problem: str = ""
    log: str | None = None


@frozen
class Selection:
    """A filter on rows.

    An empty field matches every row, and only `states` can exclude an unreadable job.
    """

    states: Collection[str] = ()
    causes: Collection[str] = ()
    names: Collection[str] = ()
    since: timedelta | None = None
    older_than: timedelta | None = None

    def __call__(self, row: Row) -> bool:
        if row.created is None:
            return not self.states or row.state in self.states
        if self.since is not None or self.older_than is not None:
            age = datetime.now(UTC) - datetime.fromisoformat(row.created)
            if age < (self.older_than or timedelta.min) or (
                self.since is not None and age > self.since
            ):
                return False
        return (
            (not self.states or row.state in self.states)
            and (not self.causes or row.cause in self.causes)
            and (
                not self.names or any(row.name == n or fnmatchcase(row.name, n) for n in self.names)
            )
        )


def list_jobs(hosts: Sequence[Host], selection: Selection) -> Iterator[Row]:
    """Yield jobs that need attention, then unfinished jobs, then the rest, each newest first.

    A sweep has one row for all its members. The last group is read lazily, so that the first screen
    does not wait for it.
    """
    roots = [host.root for host in hosts]
    leading = [sorted({*root.markers(), *root.escalated(), *root.failed()}) for root in roots]
    rows = [
        row for host, ids in zip(hosts, leading, strict=True) for row in _active_rows(host, ids)
    ]
    rows.sort(key=lambda row: (row.attention, not _is_finished(row), row.id), reverse=True)
    yield from filter(selection, rows)
    rest = (_inactive_rows(host, set(ids)) for host, ids in zip(hosts, leading, strict=True))
    yield from filter(selection, merge(*rest, reverse=True))


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{number} {state}" for state, number in counts.items())


def _is_finished(row: Row) -> bool:
    return row.state not in UNREADABLE and State(row.state).finished


def _row(job_id: str, root: str, summary: Summary) -> Row:
    _, name, state, cause, attempts, created, updated, *_ = summary
    return Row(job_id, root, name, state, cause or NO_CAUSE, attempts, created, updated)


def _inactive_rows(host: Host, listed: Collection[str]) -> Iterator[Row]:
    """Yield a row for each job not in `listed`, from its summary where that is valid."""
    root, jobs = str(host.root.paths.directory), str(host.root.paths.jobs)
    for job_id in (each for each in host.root.job_ids() if each not in listed):
        summary = read_summary(f"{jobs}/{job_id}")
        if summary and not summary.sweep and summary.state != State.ESCALATED:
            yield _row(job_id, root, summary)
        elif not summary or summary.sweep in ("", job_id):
            yield from _rows_from_events(host, [job_id], is_dealt_with=True)


def _active_rows(host: Host, ids: Iterable[str]) -> Iterator[Row]:
    """Yield an up-to-date row for each of these jobs.

    The summary is trusted only for a job that is plainly over, or plainly pending in the queue.
    """
    root, jobs = str(host.root.paths.directory), str(host.root.paths.jobs)
    queues: dict[tuple[str | int, ...], set[tuple[str | int, ...]]] = {}
    to_fold = []
    for job_id in ids:
        summary = read_summary(f"{jobs}/{job_id}")
        if summary and summary.sweep:
            if summary.sweep == job_id:
                to_fold.append(job_id)
            continue
        if summary and summary.run and summary.state == State.PENDING:
            if (cluster := tuple(summary.run[:2])) not in queues:
                queues[cluster] = _waiting_runs(host, job_id)
            # A job that has run before may have steps to show.
            settled = tuple(summary.run[2:]) in queues[cluster] and summary.attempts == 1
        else:
            settled = summary is not None and summary.state in (State.SUCCEEDED, State.CANCELLED)
        if summary and settled:
            yield _row(job_id, root, summary)
        else:
            to_fold.append(job_id)
    if to_fold:
        yield from _rows_from_events(host, to_fold)


def _waiting_runs(host: Host, job_id: str) -> set[tuple[str | int, ...]]:
    """Return the runs on a job's cluster that are pending, with no hold or other news."""
    with suppress(Exception):  # then each job is read in full, which reports the error
        runs = host.scheduler(host.root.record(job_id)).queue(None)
        waiting = (run for run in runs if run.phase is Phase.PENDING)
        plain = (run for run in waiting if not (run.holder or run.blocked or run.signs or run.note))
        return {(run.handle.id, run.token, run.restarts) for run in plain}
    return set()


def _rows_from_events(host: Host, ids: list[str], is_dealt_with: bool = False) -> Iterator[Row]:
    """Yield rows for these jobs from their whole records and the scheduler's queue.

    With `is_dealt_with`, one that has failed needs nobody.
    """
    from dunscaith.query.attention import job_trouble
    from dunscaith.query.status import present
    from dunscaith.query.steps import latest_training

    root = str(host.root.paths.directory)
    records, damaged = read_jobs(host.root, ids)
    yield from (_unreadable(job_id, root, error) for job_id, error in damaged.items())
    yield from (_sweep_row(host, each, is_dealt_with) for each in records if each.job.sweep)
    records = [each for each in records if not (each.job.sweep or each.job.member)]
    for record, status in zip(records, present(host, records), strict=True):
        row = _row(record.id, root, summarise(record.job, record.state))
        if training := None if record.state.finished else latest_training(record):
            row = row._replace(step=training.last, total_steps=training.total)
        yield _marked(
            row._replace(warning=status.warning), job_trouble(record, status, is_dealt_with)
        )


def _sweep_row(host: Host, record: Record, is_dealt_with: bool) -> Row:
    from dunscaith.query.attention import sweep_trouble
    from dunscaith.query.sweep import count, present_sweep

    root = str(host.root.paths.directory)
    try:
        status, members = present_sweep(host, Sweep(host.root, record))
        trouble = sweep_trouble(host.root, status, members, is_dealt_with)
    except Exception as error:
        return _unreadable(record.id, root, readable(error))
    row = _row(record.id, root, summarise(record.job, record.state))
    row = row._replace(state=status.state, warning=status.warning, counts=count(members))
    return _marked(row, trouble)


def _marked(row: Row, trouble: "Trouble | None") -> Row:
    return row._replace(attention=True, problem=trouble.line, log=trouble.log) if trouble else row


def _unreadable(job_id: str, root: str, error: DunscaithError) -> Row:
    if isinstance(error, NewerFormatError):
        return Row(
            job_id, root, str(error.job_name or ""), NEWER, warning=str(error), attention=True
        )
    return Row(job_id, root, warning=str(error), attention=True)
