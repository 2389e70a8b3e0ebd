"""Decides, across all of an attempt's nodes, which programs get the stop signal first.

Programs that save go before the programs that only serve them, in the order of `Kind`. A task's
*turn* is the last kind of its programs that may be signalled so far.
"""

from collections.abc import Collection, Sequence

from dunscaith.node.stop_sequence import NOBODY, Kind
from dunscaith.supervisor.attempt.heartbeat import Heartbeat

# Seconds for every shim to say what it runs. After that, a silent task may be saving.
KINDS_TIMEOUT = 2


class StopSequence:
    """The progress of a stop. `parts` has the task numbers of each role, or of the whole job."""

    def __init__(self, heartbeat: Heartbeat, parts: Sequence[range]) -> None:
        self._heartbeat = heartbeat
        self._part = {task: index for index, tasks in enumerate(parts) for task in tasks}
        # The earliest kind that each task has reported since the stop.
        self._first: dict[int, Kind] = {}
        # Since when only roles that ignore the signal have been left.
        self.ignored_since: float | None = None

    def could_save(self, has_saved_before: bool) -> bool:
        """Tell whether a stop would bring a save, and not merely end the command early."""
        kinds = {kind for each in self._heartbeat.shims.values() for kind in each.kinds or ()}
        # Beside a program with no handler, a program that listens on a port is probably its server.
        listener_saves = has_saved_before or Kind.NO_HANDLER not in kinds
        last = Kind.SERVES if listener_saves else Kind.MAY_SAVE
        return any(kind <= last for kind in kinds)

    @property
    def uses_callbacks(self) -> bool:
        return any(Kind.SAVES in (each.kinds or ()) for each in self._heartbeat.shims.values())

    def advance(self, now: float, waited: float, left: float) -> None:
        """Give each task its turn. The stop began `waited` seconds ago, and has `left` to go."""
        heartbeat, part = self._heartbeat, self._part
        shims = heartbeat.unreported()
        firsts = {task: min(each.kinds) for task, each in shims.items() if each.kinds}
        for task, kind in firsts.items():
            self._first[task] = min(kind, self._first.get(task, kind))
        turn: int = min(firsts.values(), default=Kind.NO_HANDLER)
        if is_unclear := any(each.kinds is None for each in shims.values()):
            turn = min(turn, Kind.MAY_SAVE if waited > KINDS_TIMEOUT else NOBODY)
        leading = {part[task] for task, kind in firsts.items() if kind == turn}
        for task, shim in shims.items():
            # The next kind may be saving too. It goes along if it is the same role's program on
            # another node, and otherwise when half of the time is gone.
            is_peer = part[task] in leading and self._first.get(task) == turn + 1
            goes_along = turn in (Kind.SAVES, Kind.MAY_SAVE) and (is_peer or waited > left)
            heartbeat.give_turn(shim, turn + 1 if goes_along else turn)
        is_ignored = firsts and not is_unclear and self._remain_without_handler(shims)
        self.ignored_since = (self.ignored_since or now) if is_ignored else None

    def _remain_without_handler(self, tasks: Collection[int]) -> bool:
        """Tell whether every role that could save has exited, and `tasks` never had a handler."""
        kinds = {self._first.get(task, Kind.NO_HANDLER) for task in tasks}
        savers = {self._part[task] for task, kind in self._first.items() if kind <= Kind.MAY_SAVE}
        have_savers_exited = bool(savers) and savers.isdisjoint(map(self._part.get, tasks))
        return have_savers_exited and kinds == {Kind.NO_HANDLER}
