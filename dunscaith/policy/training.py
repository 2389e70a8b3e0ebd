"""What the hooks have counted, and what follows from it: lost steps, progress and the time's split.

A *training* is one call of `train` or `fit`, or one loop. It has the same name in each attempt.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import AwareDatetime, Field, FiniteFloat, ValidationError, WrapValidator

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Fact
from dunscaith.spec.words import Cause

# So many of an attempt's trainings and notes are kept.
MOST_TRAININGS, MOST_NOTES = 200, 10
# The causes that can cost the steps since the last save.
FAULTS = frozenset({Cause.NON_ZERO_EXIT, Cause.OUT_OF_MEMORY, Cause.NODE_LOST, Cause.PREEMPTED})
# Seconds. A root is taken to have had one fault in this time, before those that it has recorded.
PRIOR = 12 * 3600
# A crash within so many seconds of the start is a mistake, and says nothing of the next fault.
TOO_EARLY = 60


class Phase(StrEnum):
    START_UP = "start-up"
    STEP = "step"
    EVALUATION = "evaluation"
    SAVE = "save"


class Training(Fact):
    """One rank's totals for one training in one attempt."""

    id: str
    name: str
    rank: int
    phase: Phase
    # The step that it resumed, and the last that it has completed, that it has saved, and in all.
    first: int
    last: int
    saved: int | None = None
    total: int | None = None
    finished: bool = False
    # It was ended for starting over, so it has replaced nothing.
    refused: bool = False
    # When its first step and its last step were complete, and when any phase last ended.
    first_at: AwareDatetime | None = None
    last_at: AwareDatetime | None = None
    active_at: AwareDatetime
    # The steps after the first, and the seconds that they took.
    timed_steps: int = 0
    step_seconds: FiniteFloat = 0
    evaluation_seconds: FiniteFloat = 0
    save_seconds: FiniteFloat = 0
    # The longest time of each phase that it has completed.
    longest: dict[Phase, FiniteFloat] = Field(default_factory=dict)

    @property
    def longest_save(self) -> float:
        return self.longest.get(Phase.SAVE, 0)

    @property
    def seconds_per_step(self) -> float | None:
        return self.step_seconds / self.timed_steps if self.timed_steps else None

    @property
    def safe(self) -> int:
        """The step from which a later attempt can go on."""
        return max(self.first, self.saved or 0)

    @property
    def estimated_finish(self) -> datetime | None:
        """Extrapolate the pace so far, with its evaluations and saves."""
        if not (self.total and self.timed_steps and self.first_at and self.last_at):
            return None
        pace = (self.last_at - self.first_at) / self.timed_steps
        left = min(max(self.total - self.last, 0), timedelta(days=3650) // (pace or timedelta.max))
        return self.last_at + pace * left


class Slow(Fact):
    """A rank that steadily takes `factor` times as long as the others."""

    rank: int
    node: str
    factor: FiniteFloat


class Counts(Fact):
    """The trainings of an attempt's lowest rank, and what the hooks have to say of themselves."""

    trainings: tuple[Training, ...] = ()
    notes: tuple[str, ...] = ()
    slow: Slow | None = None

    @property
    def latest(self) -> Training | None:
        return max(self.trainings, key=lambda each: each.active_at, default=None)

    @property
    def first_step_at(self) -> datetime | None:
        return min(filter(None, (each.first_at for each in self.trainings)), default=None)

    @property
    def last_step_at(self) -> datetime | None:
        return max(filter(None, (each.last_at for each in self.trainings)), default=None)

    def merged(self, later: "Counts") -> "Counts":
        """Add a shim's counts. Those of another rank only show steps that ours did not report."""
        notes = tuple(dict.fromkeys(self.notes + later.notes))[:MOST_NOTES]
        ours, theirs = self.latest, later.latest
        trainings = self.trainings
        if theirs and (ours is None or theirs.rank < ours.rank):
            trainings = later.trainings
        elif theirs and ours and theirs.rank == ours.rank:
            known = {each.id: each for each in trainings}
            known |= {
                each.id: each
                for each in later.trainings
                if each.last >= known.get(each.id, each).last
            }
            trainings = tuple(known.values())[-MOST_TRAININGS:]
        return Counts(trainings=trainings, notes=notes, slow=self.slow)

    def continued(self, survivor: "Counts") -> "Counts":
        """Add the steps and the rescue that another rank saw after the lowest rank's last."""
        ours, theirs = self.latest, survivor.latest
        if not (ours and theirs) or theirs.rank <= ours.rank:
            return self.merged(survivor)
        if ours.finished or theirs.first != ours.first or theirs.last < ours.last:
            return self
        more = theirs.last - ours.last
        changes = {key: getattr(theirs, key) for key in ("last", "last_at", "active_at") if more}
        changes["saved"] = max(ours.saved or 0, theirs.saved or 0) or None
        changes["timed_steps"] = ours.timed_steps + more
        changes["step_seconds"] = ours.step_seconds + more * (theirs.seconds_per_step or 0)
        trainings = (e.model_copy(update=changes) if e is ours else e for e in self.trainings)
        notes = tuple(dict.fromkeys(self.notes + survivor.notes))[:MOST_NOTES]
        return Counts(trainings=tuple(trainings), notes=notes, slow=self.slow)


def _none_if_damaged(value: object, parse: Callable[[object], Counts | None]) -> Counts | None:
    try:
        return parse(value)
    except ValidationError:
        return None


# For a heartbeat or a report, which must count whatever a job's process has written.
OptionalCounts = Annotated[Counts | None, WrapValidator(_none_if_damaged)]


@frozen
class Run:
    """An attempt, as far as its steps go."""

    counts: Counts
    is_over: bool
    has_succeeded: bool


def lost_steps(runs: Sequence[Run]) -> list[list[int]]:
    """Return, for each training of each attempt, how many of its steps have to be done again.

    Until a later attempt shows where it resumes, those are the steps after the last save.
    """
    kept = [[each.last for each in run.counts.trainings] for run in runs]
    open_: dict[tuple[str, int], list[tuple[int, int]]] = {}
    last_starts: list[tuple[int, int]] = []
    for at, run in enumerate(runs):
        for index, (key, training) in enumerate(_keyed(run.counts)):
            if training.refused:
                kept[at][index] = training.first
                continue
            for earlier, place in open_.setdefault(key, []):
                kept[earlier][place] = min(kept[earlier][place], training.first)
            open_[key].append((at, index))
        if run.has_succeeded:
            last_starts += (places[-1] for places in open_.values())
            open_.clear()
    for at, index in (*last_starts, *(places[-1] for places in open_.values())):
        run, training = runs[at], runs[at].counts.trainings[index]
        if run.is_over and not (training.finished or run.has_succeeded):
            kept[at][index] = training.safe
    return [
        [
            each.last - min(max(step, each.first), each.last)
            for each, step in zip(ts, ks, strict=True)
        ]
        for ts, ks in zip((run.counts.trainings for run in runs), kept, strict=True)
    ]


def has_advanced(earlier: Iterable[Counts], recent: Iterable[Counts]) -> bool:
    """Tell whether the recent attempts have saved or finished a step beyond the earlier ones'."""
    reached: dict[tuple[str, int], int] = {}
    advanced = False
    for is_recent, counts in (*((False, c) for c in earlier), *((True, c) for c in recent)):
        for key, each in _keyed(counts):
            before = reached.get(key, each.first)
            now = each.last if each.finished else each.safe
            advanced |= is_recent and now > before
            reached[key] = max(before, now)
    return advanced


def time_to_save(counts: Iterable[Counts]) -> timedelta:
    """Return how long a stop may take: a save that is under way, two steps, and its own save."""
    trainings = [training for each in counts for training in each.trainings]
    step = max((each.seconds_per_step or 0 for each in trainings), default=0)
    save = max((each.longest_save for each in trainings), default=0)
    return timedelta(seconds=2 * step + 2 * save)


def seconds_between_faults(attempts: Iterable[tuple[float, Cause | None]]) -> float:
    """Estimate the mean time between faults, from how long attempts ran and why they ended."""
    counted = [(seconds, cause) for seconds, cause in attempts if seconds > TOO_EARLY]
    faults = sum(cause in FAULTS for _, cause in counted)
    return (PRIOR + sum(seconds for seconds, _ in counted)) / (1 + faults)


def _keyed(counts: Counts) -> Iterator[tuple[tuple[str, int], Training]]:
    """Pair each training with its name, and with how many of that name have finished before it."""
    seen = Counter[str]()
    for each in counts.trainings:
        yield (each.name, seen[each.name]), each
        seen[each.name] += each.finished
