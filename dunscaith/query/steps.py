"""Works out a job's steps for `status` and `list`, and the split of its time for `report`."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from dunscaith.engine.describe import AttemptStatus, JobStatus
from dunscaith.policy.fact import Fact
from dunscaith.policy.training import Counts, Run, Training, lost_steps
from dunscaith.records.record import Record
from dunscaith.records.state import Attempt
from dunscaith.records.training import read_counts, read_runs


class Split(Fact):
    """The seconds of wall time in each use. They add up to the wall time."""

    kept_steps: float = 0
    redone_steps: float = 0
    # With the time between two trainings, and from the last step to a successful exit.
    start_up: float = 0
    saving: float = 0
    evaluation: float = 0
    # From the last step or save of an attempt that did not succeed until its end was recorded.
    noticing: float = 0
    queue: float = 0
    # The attempts of a job in which no step was ever seen.
    unseen: float = 0

    @property
    def has_steps(self) -> bool:
        return bool(self.start_up or self.kept_steps or self.redone_steps)

    @classmethod
    def total(cls, splits: Iterable["Split"]) -> "Split":
        parts = [dict(each) for each in splits]
        return cls(**{key: round(sum(each[key] for each in parts), 3) for key in cls.model_fields})


class Stretch(Fact):
    """The steps that one training has taken in one attempt. The last `lost` of them were lost."""

    first: int
    last: int
    lost: int
    first_at: datetime
    last_at: datetime


def stretches(runs: Sequence[Run]) -> list[tuple[Stretch, ...]]:
    """Return each attempt's stretches."""
    return [
        tuple(
            Stretch(first=t.first + 1, last=t.last, lost=n, first_at=t.first_at, last_at=t.last_at)
            for t, n in zip(run.counts.trainings, lost, strict=True)
            if t.first_at and t.last_at
        )
        for run, lost in zip(runs, lost_steps(runs), strict=True)
    ]


def with_steps(record: Record, status: JobStatus, now: datetime) -> JobStatus:
    """Add the steps of the job and of each attempt to a status."""
    runs = read_runs(record)
    attempts = [
        _attempt_with_steps(attempt, run, sum(lost), _next_step(record, runs[at + 1 :], now))
        for at, (attempt, run, lost) in enumerate(
            zip(status.attempts, runs, lost_steps(runs), strict=True)
        )
    ]
    notes = next((run.counts.notes for run in reversed(runs) if run.counts != Counts()), ())
    update: dict[str, object] = {"attempts": tuple(attempts), "hooks": notes}
    lasts = ((each, each.counts.latest) for each in reversed(runs))
    run, training = next(((r, t) for r, t in lasts if t and not t.refused), (None, None))
    if run and training:
        is_live = not run.is_over and not training.finished
        per_step = training.seconds_per_step
        update |= {
            "step": training.last,
            "total_steps": training.total,
            "saved_step": training.safe or None,
            "seconds_per_step": per_step and round(per_step, 4),
            "slow_rank": run.counts.slow,
            "phase": training.phase if is_live else None,
            "estimated_finish": training.estimated_finish if is_live else None,
        }
    return status.model_copy(update=update)


def latest_training(record: Record) -> Training | None:
    """Return the last training of the last two attempts, since the last may not have begun one."""
    numbers = [each.number for each in record.state.attempts if each.claim][-2:]
    return next(filter(None, (read_counts(record, each).latest for each in numbers[::-1])), None)


def split_time(record: Record, runs: Sequence[Run], wall_seconds: float, now: datetime) -> Split:
    """Split a job's wall time. Whatever lies outside its attempts is the queue's."""
    has_steps = any(run.counts.trainings for run in runs)
    inside = Split.total(
        _split_attempt(attempt, run, lost, now, has_steps)
        for attempt, run, lost in zip(record.state.attempts, runs, lost_steps(runs), strict=True)
    )
    queue = max(wall_seconds - sum(dict(inside).values()), 0)
    return inside.model_copy(update={"queue": round(queue, 3)})


def _split_attempt(
    attempt: Attempt, run: Run, lost: Sequence[int], now: datetime, has_steps: bool
) -> Split:
    if attempt.claim is None:
        return Split()
    start, trainings = attempt.claim.at, run.counts.trainings
    stop = max(attempt.ended_at or now, start)
    end = max(attempt.end.at, stop) if attempt.end and attempt.end.ending.cause else stop
    latest = run.counts.latest
    if attempt.end and attempt.end.ending.cause and latest and not latest.finished:
        stop = min(max(latest.active_at, start), stop)
    ran, noticing = (stop - start).total_seconds(), (end - stop).total_seconds()
    if not has_steps:
        return Split(unseen=ran, noticing=noticing)
    paces = [(each.seconds_per_step or 0, each.last - each.first) for each in trainings]
    redone = sum(pace * count for (pace, _), count in zip(paces, lost, strict=True))
    uses = {
        "kept_steps": sum(pace * count for pace, count in paces) - redone,
        "redone_steps": redone,
        "saving": sum(each.save_seconds for each in trainings),
        "evaluation": sum(each.evaluation_seconds for each in trainings),
    }
    # Trainings that run side by side count the same seconds more than once.
    busy = sum(uses.values())
    scale = min(ran / busy, 1) if busy else 1
    scaled = {key: seconds * scale for key, seconds in uses.items()}
    return Split(**scaled, start_up=max(ran - busy, 0), noticing=noticing)


def _next_step(record: Record, later: Iterable[Run], now: datetime) -> datetime | None:
    """Return when the job next completed a step, or now if it has yet to."""
    times = filter(None, (run.counts.first_step_at for run in later))
    return next(times, None if record.state.state.finished else now)


def _attempt_with_steps(
    status: AttemptStatus, run: Run, lost: int, next_step: datetime | None
) -> AttemptStatus:
    if not (latest := run.counts.latest):
        return status
    update: dict[str, object] = {"first_step": latest.first + 1, "last_step": latest.last}
    if latest.last == latest.first:
        update = {}
    if run.is_over:
        update["steps_lost"] = lost
    if status.downtime_seconds is not None and next_step and (last := run.counts.last_step_at):
        update["downtime_seconds"] = round(max((next_step - last).total_seconds(), 0), 1)
    return status.model_copy(update=update)
