"""Which members of a sweep hold a slot next."""

import pytest

from dunscaith.groups.sweep.slots import SlotState, next_slots
from dunscaith.records.events import Turn
from dunscaith.records.job import SweepTerms
from dunscaith.records.sweep import Slots

TERMS = SweepTerms(size=9, max_running=2, max_failed=1)
# What has become of members 0 and 1, the failures before; then who holds a slot, and who is next.
CASES = {
    "no room": ((SlotState.LIVE, SlotState.LIVE), 0, [0, 1], 2),
    "a slot is given again": ((SlotState.OVER, SlotState.LIVE), 0, [1, 2], 3),
    "one at a time": ((SlotState.OVER, SlotState.OVER), 0, [2], 3),
    "a delivery takes no room": ((SlotState.DELIVERING, SlotState.LIVE), 0, [0, 1, 2], 3),
    "at maxFailed": ((SlotState.FAILED, SlotState.LIVE), 0, [1, 2], 3),
    "past maxFailed": ((SlotState.FAILED, SlotState.LIVE), 1, [1], 9),
    "past it while a delivery fails": ((SlotState.FAILED_DELIVERING, SlotState.LIVE), 1, [0, 1], 9),
}


@pytest.mark.parametrize("name", CASES)
def test_the_next_slots(name):
    states, failed, taken, following = CASES[name]
    turns = [Turn(index, 0) for index in range(TERMS.size)]
    before = Slots(next=2, turns=9, taken=turns[:2], failed=failed)
    used = dict(zip(turns, states, strict=False))
    after = next_slots(TERMS, before, used, 9, lambda a, b: turns[a:b], True, has_ended=False)
    assert ([turn.member for turn in after.taken], after.next) == (taken, following)
