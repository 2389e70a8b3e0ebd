"""The members that hold a sweep's slots, as one pass reads them."""

from dunscaith.adapter import Handle, Rebuff
from dunscaith.engine.delivery import owes_delivery
from dunscaith.errors import RecordError
from dunscaith.groups.sweep.members import SWEEP_CANCELLED, complete_resubmit, is_current, take_turn
from dunscaith.groups.sweep.slots import Use
from dunscaith.query.sweep import is_by_administrator
from dunscaith.records.events import Cancelled, Turn
from dunscaith.records.record import Record
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State


class Holders:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._records = sweep, dict[Turn, Record]()
        self.slots = Slots()
        # A member whose record is damaged keeps its slot, since it may be running.
        self.damage: RecordError | None = None

    def read(self) -> None:
        """Opens each member that has a slot and no job yet."""
        self.slots = self._sweep.refresh()
        complete_resubmit(self._sweep, self.slots)
        known, self._records = self._records, {}
        for turn in self.slots.taken:
            try:
                record = known.get(turn) or take_turn(self._sweep, turn)
                if record.has_news():
                    record.refresh()
                self._records[turn] = record
            except RecordError as error:
                self.damage = error

    def use(self, turn: Turn) -> Use:
        member = self._records.get(turn)
        if member and not is_current(member, turn):
            return Use.OVER
        if member is None or not member.state.finished:
            return Use.LIVE
        has_failed = member.state.outcome in (State.FAILED, State.ESCALATED)
        if owes_delivery(member.job, member.state):
            return Use.FAILED_DELIVERING if has_failed else Use.DELIVERING
        return Use.FAILED if has_failed else Use.OVER

    @property
    def live(self) -> list[Record]:
        return [record for turn, record in self._records.items() if self.use(turn) is Use.LIVE]

    @property
    def in_sight(self) -> list[Record]:
        return [record for turn, record in self._records.items() if self.use(turn).keeps_slot]

    @property
    def handles(self) -> list[Handle]:
        return list(filter(None, (each.state.last_handle for each in self.in_sight)))

    @property
    def are_turned_away(self) -> bool:
        """Whether the scheduler takes no more jobs for now. One that it refuses stops no other."""
        for state in (each.state for each in self.live if not each.state.last_handle):
            rebuff = state.submission and state.submission.rebuff
            if state.submission is None or (rebuff and rebuff.rebuff is not Rebuff.REFUSED):
                return True
        return False

    @property
    def are_stopped_by_administrator(self) -> bool:
        """Tell whether an administrator has ended one, so that no other may take its place."""
        current = (record for turn, record in self._records.items() if is_current(record, turn))
        return any(is_by_administrator(each.state) for each in current)

    def cancel(self) -> list[Record]:
        """Returns those whose cancel it recorded."""
        cancelled = []
        for turn, member in self._records.items():
            while self.use(turn) is Use.LIVE:
                if member.append(Cancelled(reason=SWEEP_CANCELLED)):
                    cancelled.append(member)
        return cancelled
