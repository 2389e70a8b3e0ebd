"""Tells whether a member of a sweep that was submitted with `--after-each` may start."""

from functools import cached_property

from dunscaith.policy.after import Verdict, judge
from dunscaith.query.sweep import Roster
from dunscaith.records.events import Turn
from dunscaith.records.summary import DAMAGED
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State


class Counterparts:
    """The earlier sweep's members, as of the first question."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep

    def judge(self, turn: Turn) -> Verdict:
        if (earlier := self._sweep.earlier) is None:
            return Verdict.MET
        if (seen := self._seen) is None:  # a pruned one counts as it did when the member last ran
            return Verdict.MET if turn.attempts else Verdict.NEVER
        roster, coming = seen
        if (index := self._sweep.counterpart(turn.member)) in coming:  # which saves a read
            return Verdict.NOT_YET
        if (standing := roster.standing(index)).state == DAMAGED:
            return Verdict.NOT_YET
        verdict = judge(State(standing.state), any_finish=False)
        if verdict is Verdict.NEVER and standing.id is None:
            earlier.confirm_unopened([index])
        return verdict

    @cached_property
    def _seen(self) -> tuple[Roster, set[int]] | None:
        """The earlier sweep and those of its members that wait for a slot. None if it is pruned."""
        if (earlier := self._sweep.earlier) is None:
            return None
        slots = earlier.refresh()
        if earlier.record.is_pruned or not earlier.record.state.attempts:
            return None
        return Roster(earlier, slots), {turn.member for turn in earlier.coming_turns(slots)}


def has_due_turn(sweep: Sweep, slots: Slots) -> bool:
    """Tell whether some turn waits for nothing but a pass.

    Those that wait for their counterparts are left to the passes over the earlier sweep.
    """
    if sweep.earlier is None:
        return sweep.count_coming(slots) > 0
    verdicts = map(Counterparts(sweep).judge, sweep.coming_turns(slots))
    return any(each is not Verdict.NOT_YET for each in verdicts)
