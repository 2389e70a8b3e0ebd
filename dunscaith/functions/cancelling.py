"""Cancels calls that have not started. A start is an event too, so only one of the two can win."""

import logging
from pathlib import Path

from dunscaith import api
from dunscaith.engine.context import Caller
from dunscaith.engine.reconcile import first_pass, reconcile
from dunscaith.groups.related import reconcile_unblocked
from dunscaith.groups.sweep.members import open_turn
from dunscaith.records.events import Cancelled, Turn
from dunscaith.records.record import Record
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.spec.words import State

log = logging.getLogger("dunscaith")


def has_started(record: Record) -> bool:
    return any(each.claim for each in record.state.since_opening)


def coming_turns(sweep: Sweep, slots: Slots) -> set[Turn]:
    """Return the turns that have a slot or are still to get one."""
    return set() if sweep.record.state.finished else {*slots.taken, *sweep.turns(slots.next)}


def next_turn(index: int, member: Record | None) -> Turn:
    """Return the turn that would open or reopen a member."""
    return Turn(index, len(member.state.attempts) if member else 0)


class Canceller:
    """Records any number of cancels, and then carries them out with one look at the queue."""

    def __init__(self, root: Path) -> None:
        self._host = api.open_root(root, "cancel")
        self._root = self._host.root.open_to_act()
        self._sweeps: dict[str, tuple[Sweep, set[Turn]]] = {}
        self._changed: list[Record] = []

    def drop_waiting_members(self, sweep_id: str) -> None:
        """Let no further member of a sweep have a slot, as after `maxFailed`."""
        sweep = Sweep(self._root, self._root.record(sweep_id))
        while (slots := sweep.refresh()).next < sweep.turn_count:
            sweep.replace(slots.model_copy(update={"next": sweep.turn_count}))
        self._changed.append(sweep.record)

    def cancel(self, job_id: str | None, sweep_id: str | None, index: int) -> bool:
        """Cancel a job, or a member that may have no id yet. Return whether it will never start."""
        if job_id or not sweep_id:
            return self._cancel(self._root.record(job_id or ""))
        sweep, coming = self._sweep(sweep_id)
        record = sweep.member(index)
        if (turn := next_turn(index, record)) not in coming:
            return record is None or self._cancel(record)
        # The member needs a record in which to be cancelled, and the scheduler need not be asked.
        is_cancelled = self._cancel(record := open_turn(sweep, turn))
        if is_cancelled and not record.state.submissions and turn not in sweep.refresh().taken:
            first_pass(self._host, self._changed.pop(), Caller(notify_timeout=0))
        return is_cancelled

    def tell_scheduler(self) -> None:
        """Make a pass. If it fails, the cancels still hold, and a later pass removes the jobs."""
        if not self._changed:
            return
        results = reconcile(self._host, self._changed)
        results += reconcile_unblocked(self._host, results)
        for error in {str(each.error) for each in results if each.error}:
            log.warning(f"{error}; the next `dunscaith reconcile` completes the cancel")

    def _sweep(self, sweep_id: str) -> tuple[Sweep, set[Turn]]:
        if sweep_id not in self._sweeps:
            sweep = Sweep(self._root, self._root.record(sweep_id))
            self._sweeps[sweep_id] = sweep, coming_turns(sweep, sweep.refresh())
        return self._sweeps[sweep_id]

    def _cancel(self, record: Record) -> bool:
        record.refresh()
        while not (has_started(record) or record.state.finished):
            record.append(Cancelled())
        if has_started(record) or record.state.state is not State.CANCELLED:
            return False
        self._changed.append(record)
        return True
