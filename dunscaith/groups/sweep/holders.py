"""The members that hold a sweep's slots, as one pass reads them."""

from dunscaith.adapter import Handle, Rebuff
from dunscaith.engine.delivery import owes_delivery
from dunscaith.errors import RecordError
from dunscaith.groups.sweep.counterparts import Counterparts
from dunscaith.groups.sweep.members import SWEEP_CANCELLED, complete_resubmit, is_current, open_turn
from dunscaith.groups.sweep.slots import SlotState, next_slots
from dunscaith.query.sweep import is_by_administrator
from dunscaith.records.events import Cancelled, Turn
from dunscaith.records.record import Record
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State


class SlotHolders:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._records = sweep, dict[Turn, Record]()
        self.slots = Slots()
        # A member whose record is damaged keeps its slot, since it may be running.
        self.record_error: RecordError | None = None

    def read(self) -> None:
        """Read the slots and their members, opening each member that has a slot and no job yet."""
        self.slots = self._sweep.refresh()
        complete_resubmit(self._sweep, self.slots)
        known, self._records = self._records, {}
        for turn in self.slots.taken:
            try:
                record = known.get(turn) or open_turn(self._sweep, turn)
                if record.has_news():
                    record.refresh()
                self._records[turn] = record
            except RecordError as error:
                self.record_error = error

    def advance_slots(self, may_start: bool = True) -> bool:
        """Take back the slots of finished members and give them on. Return False if none moved."""
        sweep, state = self._sweep, self._sweep.record.state
        is_stopped = state.hold or sweep.record.is_waiting or sweep.root.pause_file()
        wanted = next_slots(
            sweep.terms,
            self.slots,
            {turn: self.slot_state(turn) for turn in self.slots.taken},
            sweep.turn_count,
            sweep.turns,
            may_start=may_start and not (is_stopped or self.has_unsubmitted_member),
            has_ended=state.finished or self.has_administrator_cancel,
            judge=Counterparts(sweep).judge,
        )
        if wanted != self.slots:
            sweep.replace(wanted)
        return wanted != self.slots

    def slot_state(self, turn: Turn) -> SlotState:
        member = self._records.get(turn)
        if member and not is_current(member, turn):
            return SlotState.OVER
        if member is None or not member.state.finished:
            return SlotState.LIVE
        has_failed = member.state.outcome in (State.FAILED, State.ESCALATED)
        if owes_delivery(member.job, member.state):
            return SlotState.FAILED_DELIVERING if has_failed else SlotState.DELIVERING
        return SlotState.FAILED if has_failed else SlotState.OVER

    @property
    def live(self) -> list[Record]:
        """Return the members that have a slot and have not finished."""
        return [
            record
            for turn, record in self._records.items()
            if self.slot_state(turn) is SlotState.LIVE
        ]

    @property
    def keeping_slots(self) -> list[Record]:
        """Return the live members, and the finished ones that still owe a delivery."""
        return [
            record for turn, record in self._records.items() if self.slot_state(turn).keeps_slot
        ]

    @property
    def handles(self) -> list[Handle]:
        return list(filter(None, (each.state.last_handle for each in self.keeping_slots)))

    @property
    def has_unsubmitted_member(self) -> bool:
        """Tell whether a member is still waiting for the scheduler to take it.

        A member that the scheduler has refused outright does not count, since it says nothing of
        the others.
        """
        for state in (
            each.state for each in self.live if not (each.state.last_handle or each.job.is_packed)
        ):
            rebuff = state.submission and state.submission.rebuff
            if state.submission is None or (rebuff and rebuff.rebuff is not Rebuff.REFUSED):
                return True
        return False

    @property
    def has_administrator_cancel(self) -> bool:
        """Tell whether an administrator has cancelled a member, so that none may replace it."""
        current = (record for turn, record in self._records.items() if is_current(record, turn))
        return any(is_by_administrator(each.state) for each in current)

    def cancel(self) -> list[Record]:
        """Record the cancel of every live member, and return the members that it cancelled."""
        cancelled = []
        for turn, member in self._records.items():
            while self.slot_state(turn) is SlotState.LIVE:
                if member.append(Cancelled(reason=SWEEP_CANCELLED)):
                    cancelled.append(member)
        return cancelled
