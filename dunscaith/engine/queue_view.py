"""Read the queue and the accounts once, for all the jobs of a pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import methodcaller

from dunscaith.adapter import Handle, Phase, Run, Scheduler
from dunscaith.engine.connections import Connections
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, readable
from dunscaith.policy.pack_notes import of_member
from dunscaith.records.record import Record
from dunscaith.records.state import JobState


class Accounts(Enum):
    """How the question to sacct went."""

    UNASKED = auto()
    NOT_KEPT = auto()
    FAILED = auto()
    ANSWERED = auto()


@dataclass
class QueueView:
    """One job's runs, as the scheduler showed them.

    Read the record first and the view second. A newer record can name a job that the view lacks,
    and that job would pass for ended.
    """

    runs: list[Run] = field(default_factory=list)
    # From the accounts.
    past: list[Run] = field(default_factory=list)
    accounts: Accounts = Accounts.UNASKED
    error: DunscaithError | None = None

    def run(self, handle: Handle | None, token: str | None) -> Run | None:
        """Find a run in the queue by its id and its token, since the scheduler reuses ids."""
        return next((run for run in self.runs if (run.handle, run.token) == (handle, token)), None)

    def past_run(self, handle: Handle | None, token: str | None, restarts: int) -> Run | None:
        wanted = (handle, token, restarts)
        return next((r for r in self.past if (r.handle, r.token, r.restarts) == wanted), None)

    def with_token(self, token: str) -> Run | None:
        """Find a run with this token in the queue or the accounts, preferring one not yet ended."""
        runs = [run for run in (*self.runs, *self.past) if run.token == token]
        return min(runs, key=lambda run: run.phase is Phase.ENDED, default=None)


def is_pending_or_running(run: Run | None) -> bool:
    return run is not None and run.phase in (Phase.PENDING, Phase.RUNNING)


def ask_scheduler(host: Host, records: Sequence[Record]) -> dict[str, QueueView]:
    """Return a view by job id, for these records and any other job with a token in the queue."""
    views: dict[str, QueueView] = defaultdict(
        QueueView, {record.id: QueueView() for record in records}
    )
    groups = defaultdict(list)
    for record in records:
        groups[record.job.adapter, record.job.cluster].append(record)
    for group in groups.values():
        try:
            _ask_cluster(host, group, views)
        except Exception as error:
            views.update({record.id: QueueView(error=readable(error)) for record in group})
    return dict(views)


def packs_of(member: Record, runs: Iterable[Run]) -> list[Run]:
    """Pick out the packs in which a member has run, each with no note but the member's own."""
    attempts = {attempt.token: attempt.number for attempt in member.state.attempts}
    index = member.job.member.index if member.job.member else 0
    return [
        replace(run, note=of_member(run.note, index, attempts[run.token]))
        for run in runs
        if run.token in attempts
    ]


def _ask_cluster(host: Host, records: list[Record], views: dict[str, QueueView]) -> None:
    connections = Connections(host, records)
    everywhere = connections.ask(lambda scheduler: _queue(scheduler, records))
    for run in everywhere:
        views[run.token.partition("-")[0]].runs.append(run)
    elsewhere = defaultdict(list)
    for record in records:
        for cluster in _other_clusters(record.state):
            elsewhere[cluster].append(record.id)
    for cluster, job_ids in elsewhere.items():
        try:
            runs = connections.ask(methodcaller("queue", cluster))
        except DunscaithError as error:
            views.update({job_id: QueueView(error=error) for job_id in job_ids})
            continue
        for job_id in job_ids:
            views[job_id].runs += [run for run in runs if run.token.startswith(job_id)]
        everywhere += runs
    for record in (each for each in records if each.job.is_packed):
        views[record.id].runs += packs_of(record, everywhere)
    unfinished = [r for r in records if not r.state.finished and not views[r.id].error]
    _ask_accounts(host, connections, unfinished, views)


def _queue(scheduler: Scheduler, records: list[Record]) -> list[Run]:
    runs = scheduler.queue(None)
    seen = {run.token.partition("-")[0] for run in runs}
    # A root can be shared by two clusters, and the queue of one knows nothing of the other's jobs.
    if any(record.id not in seen for record in records):
        scheduler.confirm()
    return runs


def _other_clusters(state: JobState) -> set[str]:
    return {handle.cluster for handle in state.handles if handle.cluster}


def _ask_accounts(
    host: Host, connections: Connections, records: Iterable[Record], views: dict[str, QueueView]
) -> None:
    """Add the accounts to the views that need them.

    That takes one call for each cluster's ended runs, and one for the tokens that have no id yet.
    """
    questions = defaultdict(list)
    for record in records:
        if _needs_accounts(record.state, views[record.id]):
            handle = record.state.attempt.handle
            questions[handle is None, handle.cluster if handle else None].append(record)
    for group in questions.values():
        handles = [r.state.attempt.handle for r in group if r.state.attempt.handle]
        names = {r.state.attempt.token or "": r.job.name for r in group}
        age = host.root.now() - min(record.state.attempt.opened_at for record in group)
        try:
            past = connections.ask(methodcaller("accounts", handles, names, age))
            accounts = Accounts.NOT_KEPT if past is None else Accounts.ANSWERED
        except DunscaithError:
            past, accounts = None, Accounts.FAILED
        for record in group:
            views[record.id].accounts = accounts
            own = [run for run in past or () if run.token == record.state.attempt.token]
            views[record.id].past += packs_of(record, own) if record.job.is_packed else own


def _needs_accounts(state: JobState, view: QueueView) -> bool:
    attempt, submission = state.attempt, state.submission
    if attempt.handle is None:
        return bool(
            submission and submission.unclear_tries and not view.with_token(submission.token)
        )
    run = view.run(attempt.handle, attempt.token)
    return run is None or not is_pending_or_running(run) or run.restarts > attempt.restarts
