"""Decides which members of a sweep hold a slot next. It does no I/O."""

from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum, auto

from dunscaith.policy.after import Verdict
from dunscaith.records.events import Turn
from dunscaith.records.job import SweepTerms
from dunscaith.records.sweep import Slots

# Slots are given one at a time, so that few members run into a site's submit limit. A large sweep
# goes faster: each step gives one slot for this many live members.
LIVE_PER_NEW_SLOT = 16


class SlotState(Enum):
    """What has become of a turn that holds a slot."""

    LIVE = auto()
    # The member has finished, and keeps its slot until its notification or upload is done.
    DELIVERING = auto()
    FAILED_DELIVERING = auto()
    OVER = auto()
    FAILED = auto()

    @property
    def keeps_slot(self) -> bool:
        return self not in (SlotState.OVER, SlotState.FAILED)


def next_slots(
    terms: SweepTerms,
    slots: Slots,
    states: Mapping[Turn, SlotState],
    turn_count: int,
    turns: Callable[[int, int], list[Turn]],
    may_start: bool,
    has_ended: bool,
    judge: Callable[[Turn], Verdict] = lambda turn: Verdict.MET,
) -> Slots:
    """Free the slots of the turns that are over, and give slots to the next turns.

    `turns` returns the turns from one position to another. If `has_ended`, or once more than
    maxFailed have failed, every turn that still waits is dropped. `judge` tells whether a turn's
    counterpart lets it start.
    """
    taken = [turn for turn in slots.taken if states[turn].keeps_slot]
    counts = Counter(states.values())
    # A resubmit adds turns, and starts the count of failures again.
    failed = counts[SlotState.FAILED] + (slots.failed if slots.turns == turn_count else 0)
    slots = slots.model_copy(update={"turns": turn_count, "failed": failed})
    is_given_up = slots.is_given_up(terms, more=counts[SlotState.FAILED_DELIVERING])
    if has_ended or is_given_up:
        return slots.model_copy(update={"next": turn_count, "taken": tuple(taken), "passed": ()})
    live = counts[SlotState.LIVE]
    room = terms.max_running - live if may_start else 0
    room = room if terms.packed else min(room, max(live // LIVE_PER_NEW_SLOT, 1))
    slots = slots.model_copy(update={"taken": tuple(taken)})
    return _give_slots(slots, room, turns, judge)


def _give_slots(
    slots: Slots,
    room: int,
    turns: Callable[[int, int], list[Turn]],
    judge: Callable[[Turn], Verdict],
) -> Slots:
    """Give slots to the first turns that may start, and drop those that never may.

    A turn that must wait is passed over only for the sake of a later one, which keeps them few.
    """
    given, passed, waiting, stop = list[Turn](), list[Turn](), list[Turn](), slots.next
    for turn in slots.passed:
        if (verdict := judge(turn)) is Verdict.MET and len(given) < room:
            given.append(turn)
        elif verdict is not Verdict.NEVER:
            passed.append(turn)
    positions = range(slots.next, slots.turns)
    for position, turn in ((at, each) for at in positions for each in turns(at, at + 1)):
        if (verdict := judge(turn)) is Verdict.NOT_YET:
            waiting.append(turn)
            continue
        if verdict is Verdict.MET:
            if len(given) >= room:
                break
            given.append(turn)
        passed += waiting
        waiting, stop = [], position + 1
    taken = tuple(dict.fromkeys([*slots.taken, *given]))
    return slots.model_copy(update={"next": stop, "taken": taken, "passed": tuple(passed)})
