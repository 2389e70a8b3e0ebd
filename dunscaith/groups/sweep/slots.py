"""Which members of a sweep hold a slot next. No I/O."""

from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum, auto

from dunscaith.records.events import Turn
from dunscaith.records.job import SweepTerms
from dunscaith.records.sweep import Slots

# Slots are given one at a time, so that few members meet a site's limit. Only where many are taken
# does a step give more: one for each so many of them.
STRIDE = 16


class Use(Enum):
    """What has become of a turn that holds a slot."""

    LIVE = auto()
    # It has finished, and is kept in sight until its notification or upload is done.
    DELIVERING = auto()
    FAILED_DELIVERING = auto()
    OVER = auto()
    FAILED = auto()

    @property
    def keeps_slot(self) -> bool:
        return self not in (Use.OVER, Use.FAILED)


def next_slots(
    terms: SweepTerms,
    slots: Slots,
    uses: Mapping[Turn, Use],
    turn_count: int,
    turns: Callable[[int, int], list[Turn]],
    may_start: bool,
    has_ended: bool,
) -> Slots:
    """`turns` gives those from one position to another. `has_ended` drops all that still wait."""
    taken = [turn for turn in slots.taken if uses[turn].keeps_slot]
    counts = Counter(uses.values())
    failed = slots.failed * (slots.turns == turn_count) + counts[Use.FAILED]
    slots = slots.model_copy(update={"turns": turn_count, "failed": failed})
    is_given_up = slots.is_given_up(terms, more=counts[Use.FAILED_DELIVERING])
    start = stop = turn_count if has_ended or is_given_up else slots.next
    if may_start:
        room = min(terms.max_running - counts[Use.LIVE], max(counts[Use.LIVE] // STRIDE, 1))
        stop = min(start + max(room, 0), turn_count)
    taken = list(dict.fromkeys([*taken, *turns(start, stop)]))
    return slots.model_copy(update={"next": stop, "taken": tuple(taken)})
