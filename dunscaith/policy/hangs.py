"""Decides from the ranks' pulses whether training hangs, and which rank is slow.

Training hangs when every rank is far beyond the longest time that its phase has taken, and none is
at work. The ranks that have begun the fewest collectives are those that the others wait for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from statistics import median
from typing import Annotated

from pydantic import FiniteFloat, ValidationError, WrapValidator

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Fact
from dunscaith.policy.training import Phase, Slow

# A phase may take so many times as long as it has ever taken.
FACTOR = 5
# The shortest limits in seconds: for a step, and for what waits for a disk or a network.
SHORTEST_STEP, SHORTEST_OTHER = 20, 300
# Waiting is worth as many seconds as a restart would cost, up to this.
LONGEST_STAKE = 600
# A rank is slow at this multiple of the others' time, if that is also this share of a step.
SLOW_FACTOR, SLOW_SHARE = 1.3, 0.05
MOST_NAMED = 8


class Where(StrEnum):
    """What a rank's stack shows."""

    STEP = "step"  # the model's code, or a line at which an earlier step was seen
    OUTSIDE = "outside"  # a loader, or a callback that logs, uploads or evaluates
    UNSEEN = "unseen"


class Pulse(Fact):
    """What a shim sees of one rank. Times are in seconds."""

    rank: int
    # None if it has left its training.
    phase: Phase | None
    longest: FiniteFloat | None
    # A framework runs its loop, and so shows when that ends.
    is_sure: bool
    # Since its phase began, since its stack, children or files last moved, and since it computed.
    quiet: FiniteFloat
    still: FiniteFloat
    calm: FiniteFloat
    where: Where
    # None if its Python does not answer.
    collectives: int | None
    can_rescue: bool
    # The lower quartile and the median of its last steps' times to the end of the forward pass.
    forward: tuple[FiniteFloat, FiniteFloat] | None


def _empty_if_damaged(value: object, parse: Callable[[object], object]) -> object:
    try:
        return parse(value)
    except ValidationError:
        return ()


# For a heartbeat, which must count whatever a job's process has written.
Pulses = Annotated[tuple[Pulse, ...], WrapValidator(_empty_if_damaged)]


class Hang(Fact):
    # The last step that was complete, and the seconds since.
    step: int
    seconds: int
    # Those that the others waited for, if any stand out.
    ranks: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()


@frozen
class History:
    """What the job has shown so far, besides the pulses."""

    step: int
    # The longest time of each phase in earlier attempts.
    longest: Mapping[Phase, float] = field(default_factory=dict)
    # The seconds from this attempt's start to its training, and of the steps since its last save.
    start_up: float = 0
    unsaved: float = 0
    # How many earlier attempts have hung at this step.
    hangs_here: int = 0


def find_hang(pulses: Sequence[tuple[str, Pulse]], history: History) -> Hang | None:
    """Return the hang that these pulses show, each of which comes with its node."""
    every = [pulse for _, pulse in pulses]
    behind = _behind(every)
    computes = any(
        each.collectives is not None and each.calm < SHORTEST_STEP / 2 for each in behind
    )
    may_be_slow = computes or any(each.where is Where.OUTSIDE for each in every)
    limits = [_limit(each, history, may_be_slow) for each in every]
    pairs = list(zip(every, limits, strict=True))
    if not all(limit and each.quiet > limit and each.still > limit / 2 for each, limit in pairs):
        return None
    # A loop of the user's own may have ended, and its program gone on to other work.
    if not any(each.is_sure or each.where is not Where.UNSEEN for each in every):
        return None
    is_busy = any(each in behind and limit and each.calm < limit / 2 for each, limit in pairs)
    first = next((each for each in behind if each.rank == 0), None)
    # Programs give long work to rank 0 alone or to all ranks, but not to one of the others.
    if (is_busy and (first or len(behind) > 1)) or (first and first.where is Where.UNSEEN):
        return None
    return describe_hang(pulses, history.step)


def describe_hang(pulses: Sequence[tuple[str, Pulse]], step: int) -> Hang:
    """Name the ranks that the others wait for, unless they are more than half."""
    behind = _behind([pulse for _, pulse in pulses])
    named = [(node, each) for node, each in pulses if each in behind]
    named = named if 2 * len(named) <= len(pulses) else []
    return Hang(
        step=step,
        seconds=round(min(pulse.quiet for _, pulse in pulses)),
        ranks=tuple(sorted(each.rank for _, each in named))[:MOST_NAMED],
        nodes=tuple(dict.fromkeys(node for node, _ in named))[:MOST_NAMED],
    )


def find_slow(pulses: Sequence[tuple[str, Pulse]], step_seconds: float) -> Slow | None:
    """Return the slowest rank, if in three steps of four it is well behind the others' median."""
    timed = sorted((each.forward, each.rank, node) for node, each in pulses if each.forward)
    # The ranks of two trainings that run side by side cannot be compared.
    if len(timed) < 2 or len({rank for _, rank, _ in timed}) < len(pulses):
        return None
    (low, middle), rank, node = timed.pop()
    others = median(times[1] for times, _, _ in timed)
    if not (
        others > 0 and low >= SLOW_FACTOR * others and low - others > SLOW_SHARE * step_seconds
    ):
        return None
    return Slow(rank=rank, node=node, factor=round(middle / others, 1))


def _limit(pulse: Pulse, history: History, may_be_slow: bool) -> float | None:
    """Return the seconds that a rank's phase may take, or None if that has never been seen."""
    seen = [pulse.longest, history.longest.get(pulse.phase)] if pulse.phase else []
    if not (known := [each for each in seen if each is not None]):
        return None
    is_step = pulse.phase in (Phase.STEP, Phase.START_UP) and not may_be_slow
    stake = history.start_up + (0 if pulse.can_rescue else history.unsaved)
    shortest = SHORTEST_STEP if is_step else SHORTEST_OTHER
    doublings = max(history.hangs_here - 1, 0)
    return float(max(shortest, FACTOR * max(known), min(stake, LONGEST_STAKE)) * 2**doublings)


def _behind(pulses: Sequence[Pulse]) -> set[Pulse]:
    counts = [-1 if each.collectives is None else each.collectives for each in pulses]
    lowest = min(counts, default=0)
    return {each for each, count in zip(pulses, counts, strict=True) if count == lowest}
