"""Decide which kinds of program, on all of an attempt's nodes, may get the stop signal by now."""

from collections.abc import Sequence

from dunscaith.node.stop_sequence import NOBODY, Kind
from dunscaith.supervisor.attempt.heartbeat import Heartbeat

# Seconds for every task to say what it runs. After that, one that has not may be saving.
LONGEST_SILENCE = 2


class Turns:
    """`parts` holds the task numbers of each role, or of the whole job."""

    def __init__(self, heartbeat: Heartbeat, parts: Sequence[range]) -> None:
        self._heartbeat = heartbeat
        self._part = {task: at for at, tasks in enumerate(parts) for task in tasks}
        # The first kind that each task has had since the stop.
        self._first: dict[int, Kind] = {}
        # Since when only roles that ignore the signal have been left.
        self.ignored_since: float | None = None

    def could_save(self, has_saved_before: bool) -> bool:
        """Say whether a stop would bring a save, and not merely end the command early."""
        kinds = {kind for each in self._heartbeat.members.values() for kind in each.kinds or ()}
        # Beside a program with no handler, one that listens on a port is probably its server.
        listener_saves = has_saved_before or Kind.NO_HANDLER not in kinds
        last = Kind.SERVES if listener_saves else Kind.MAY_SAVE
        return any(kind <= last for kind in kinds)

    @property
    def uses_callbacks(self) -> bool:
        return any(Kind.SAVES in (each.kinds or ()) for each in self._heartbeat.members.values())

    def advance(self, now: float, waited: float, left: float) -> None:
        """Give each task its turn. The stop began `waited` seconds ago, and has `left` to go."""
        heartbeat, part = self._heartbeat, self._part
        members = {t: each for t, each in heartbeat.members.items() if t not in heartbeat.reports}
        firsts = {task: min(each.kinds) for task, each in members.items() if each.kinds}
        for task, kind in firsts.items():
            self._first[task] = min(kind, self._first.get(task, kind))
        turn: int = min(firsts.values(), default=Kind.NO_HANDLER)
        if is_unclear := any(each.kinds is None for each in members.values()):
            turn = min(turn, Kind.MAY_SAVE if waited > LONGEST_SILENCE else NOBODY)
        leading = {part[task] for task, kind in firsts.items() if kind == turn}
        for task, member in members.items():
            # The next kind may be saving too. It goes along if it is the same role's program on
            # another node, and otherwise when half of the time is gone.
            is_peer = part[task] in leading and self._first.get(task) == turn + 1
            goes_along = turn in (Kind.SAVES, Kind.MAY_SAVE) and (is_peer or waited > left)
            heartbeat.give_turn(member, turn + goes_along)
        remaining = {self._first.get(task, Kind.NO_HANDLER) for task in members}
        savers = {part[task] for task, kind in self._first.items() if kind <= Kind.MAY_SAVE}
        savers_left = savers and savers.isdisjoint(map(part.get, members))
        is_ignored = savers_left and firsts and remaining == {Kind.NO_HANDLER} and not is_unclear
        self.ignored_since = (self.ignored_since or now) if is_ignored else None
