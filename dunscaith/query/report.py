"""Works out where jobs' time went.

The JSON of these models is a public contract. Running time includes start-up and lost steps, which
`split_seconds` tells apart where the hooks have seen the steps.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import zip_longest

from dunscaith.engine.describe import NO_CAUSE
from dunscaith.engine.request import count_gpus
from dunscaith.errors import readable
from dunscaith.policy.fact import Fact
from dunscaith.policy.nodes import broken_nodes
from dunscaith.policy.usage import Usage, total
from dunscaith.query.steps import Split, Stretch, split_time, stretches
from dunscaith.query.sweep import SweepStatus
from dunscaith.query.usage import job_fit, usages
from dunscaith.records.record import Record
from dunscaith.records.state import Attempt
from dunscaith.records.training import read_runs
from dunscaith.spec.words import Cause, State

# The causes that count as failures, since nobody planned or requested them.
FAILURES = (
    *(Cause.PREEMPTED, Cause.NODE_LOST, Cause.OUT_OF_MEMORY),
    *(Cause.NON_ZERO_EXIT, Cause.LAUNCH_FAILED, Cause.UNKNOWN),
)
FIRST_WAIT = "queued"


class Span(Fact):
    """An attempt that started. `cause` is "none" if the attempt succeeded or still runs."""

    number: int
    started: datetime
    ended: datetime
    cause: str
    detail: str
    steps: tuple[Stretch, ...] = ()


class Times(Fact):
    """The time of one job or of several. Wall time is running time plus all lost time."""

    wall_seconds: float
    running_seconds: float
    gpu_hours: float
    # Of the GPUs that could be read, or None if none could.
    idle_gpu_hours: float | None = None
    # By the cause that began each wait. "queued" is the wait for the first start, and "held" all
    # the time for which a hold kept an attempt from starting.
    lost_seconds: dict[str, float]
    failures: int
    seconds_between_failures: float | None
    split_seconds: Split = Split()


class JobReport(Times):
    id: str
    name: str
    root: str
    state: State
    opened: datetime
    spans: tuple[Span, ...]
    sweep: str | None = None
    # Over all its attempts, and as in `status`.
    usage: Usage | None = None
    fit: str | None = None


class Attention(Fact):
    """A job or a sweep that needs a person, as in `list`."""

    id: str
    name: str
    state: str
    cause: str
    problem: str
    log: str | None


class NodeReport(Fact):
    node: str
    # The number of attempts in which the node was lost or broken, and in which its task failed
    # first. A bug fails first somewhere too, so only `broken` speaks against the node.
    broken: int
    failed_first: int
    jobs: int


class Report(Fact):
    at: datetime
    total: Times
    nodes: tuple[NodeReport, ...]
    # Includes the members of sweeps.
    jobs: tuple[JobReport, ...]
    sweeps: tuple[SweepStatus, ...] = ()
    attention: tuple[Attention, ...] = ()


def report(records: Iterable[Record], now: datetime, errors: list[str]) -> Report:
    """Build the report. A job with inconsistent times is left out, and named in `errors`."""
    jobs, broken, first = [], Counter[str](), Counter[str]()
    affected_jobs: dict[str, set[str]] = defaultdict(set)
    for record in records:
        try:
            jobs.append(_job(record, now))
        except Exception as error:
            errors.append(f"{record.id}: {readable(error)}")
            continue
        endings = [each.end.ending for each in record.state.attempts if each.end]
        broken.update(at_fault := broken_nodes(endings))
        first.update(culprits := [each.failure.node for each in endings if each.failure])
        for node in (*at_fault, *culprits):
            affected_jobs[node].add(record.id)
    nodes = [
        NodeReport(node=node, broken=broken[node], failed_first=first[node], jobs=len(ids))
        for node, ids in sorted(affected_jobs.items())
    ]
    nodes.sort(key=lambda each: (each.broken, each.failed_first), reverse=True)
    return Report(at=now, total=total_times(jobs), nodes=tuple(nodes), jobs=tuple(jobs))


def _job(record: Record, now: datetime) -> JobReport:
    job, attempts = record.job, record.state.attempts
    lost: dict[str, float] = defaultdict(float)
    wait_cause, gpu_hours, holds = FIRST_WAIT, 0.0, list(_holds(record, now))
    for attempt in attempts:
        ended = max(attempt.end.at if attempt.end else now, attempt.opened_at)
        since, until = attempt.opened_at, attempt.claim.at if attempt.claim else ended
        held = sum(_seconds(max(start, since), min(end, until)) for start, end in holds)
        lost[Cause.HELD] += held
        lost[wait_cause] += max(_seconds(since, until) - held, 0)
        if attempt.claim:
            submission = record.state.submissions.get(attempt.claim.token)  # none in a pack
            ran = record.job_at(attempt.number)
            gpus = count_gpus(ran)
            gpus += submission.intent.spare_nodes * ran.gpus_per_node if submission else 0
            gpu_hours += gpus * max(attempt.lifetime(now).total_seconds(), 0) / 3600
        wait_cause = _cause(attempt) if _cause(attempt) != NO_CAUSE else FIRST_WAIT
        if attempt.claim and attempt.ended_at and _cause(attempt) != NO_CAUSE:
            lost[wait_cause] += _seconds(attempt.ended_at, ended)  # until somebody noticed
    runs, used = read_runs(record), usages(record)
    with_steps = zip(attempts, stretches(runs), strict=True)
    spans = [_span(each, each.claim.at, steps, now) for each, steps in with_steps if each.claim]
    running = sum(_seconds(span.started, span.ended) for span in spans)
    times = _times(running, gpu_hours, lost, sum(_cause(each) in FAILURES for each in attempts))
    split = split_time(record, runs, times.wall_seconds, now)
    idle = _sum(map(_idle_gpu_hours, filter(None, used)))
    return JobReport(
        **dict(times) | {"split_seconds": split, "idle_gpu_hours": idle},
        id=job.id,
        name=job.name,
        root=str(record.paths.directory.parents[1]),
        state=record.state.state,
        opened=attempts[0].opened_at,
        spans=tuple(spans),
        sweep=job.member.sweep if job.member else None,
        usage=total([*filter(None, used)]),
        fit=None if job.member else job_fit(record, used),
    )


def _idle_gpu_hours(usage: Usage) -> float | None:
    busy = usage.gpu_utilization
    return None if busy is None else (1 - busy) * usage.gpus * usage.seconds / 3600


def _sum(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return round(sum(known), 4) if known else None


def _holds(record: Record, now: datetime) -> Iterator[tuple[datetime, datetime]]:
    """Yield the start and end of each period in which a job was held."""
    events = record.events
    for change, following in zip_longest(record.state.changes, record.state.changes[1:]):
        if change.state is State.HELD and change.number <= len(events):
            is_over = following and following.number <= len(events)
            yield events[change.number - 1].at, events[following.number - 1].at if is_over else now


def _cause(attempt: Attempt) -> str:
    return (attempt.end.ending.cause if attempt.end else None) or NO_CAUSE


def _span(attempt: Attempt, started: datetime, steps: tuple[Stretch, ...], now: datetime) -> Span:
    return Span(
        number=attempt.number,
        started=started,
        ended=max(attempt.ended_at or now, started),
        cause=_cause(attempt),
        detail=attempt.end.ending.detail if attempt.end else "running",
        steps=steps,
    )


def _seconds(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)


def _times(running: float, gpu_hours: float, lost: dict[str, float], failures: int) -> Times:
    worst_first = sorted(lost.items(), key=lambda item: item[1], reverse=True)
    return Times(
        wall_seconds=round(running + sum(lost.values()), 3),
        running_seconds=round(running, 3),
        gpu_hours=round(gpu_hours, 4),
        lost_seconds={cause: round(seconds, 3) for cause, seconds in worst_first if seconds},
        failures=failures,
        seconds_between_failures=round(running / failures, 3) if failures else None,
    )


def total_times(jobs: Sequence[JobReport]) -> Times:
    lost: dict[str, float] = defaultdict(float)
    for cause, seconds in (item for job in jobs for item in job.lost_seconds.items()):
        lost[cause] += seconds
    running, gpu_hours = sum(j.running_seconds for j in jobs), sum(j.gpu_hours for j in jobs)
    times = _times(running, gpu_hours, lost, sum(job.failures for job in jobs))
    split, idle = Split.total(j.split_seconds for j in jobs), _sum(j.idle_gpu_hours for j in jobs)
    return times.model_copy(update={"split_seconds": split, "idle_gpu_hours": idle})
