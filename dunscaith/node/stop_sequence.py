"""Keep track of when each of a task's programs may get the stop signal.

What saves goes first, and what only serves it goes when that has left, on any node. Each shim tells
the supervisor which kinds of program it has left, and the supervisor answers whose turn it is.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

from dunscaith.node.machine import Machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# The turn while some task has yet to say what it runs.
NOBODY = -1


class Kind(IntEnum):
    """What a program would do with the stop signal, in the order in which they get it."""

    SAVES = 0  # it asks dunscaith's callbacks whether to stop
    MAY_SAVE = 1  # it has a handler
    SERVES = 2  # it has a handler, listens on a port, and is no rank of a distributed trainer
    NO_HANDLER = 3


class Turns:
    def __init__(self, config: Config, machine: Machine) -> None:
        self._config, self._machine = config, machine
        # The supervisor is about to warn of the time limit, and asks whether anything could save.
        self.is_asked = False
        self.signals_every_process = self.is_terminated = False
        self._turn: int | None = None
        self._stopped_at: float | None = None
        # The kinds before the stop, and after it those that are left of each group of programs.
        self._seen: list[int] | None = None
        self._left: dict[object, list[int]] = {}

    @property
    def kinds(self) -> list[int] | None:
        """List the kinds of this task's programs, or return None if they are not known yet."""
        if self._stopped_at is None:
            return self._seen
        groups = list(self._left.values())
        return sorted({kind for kinds in groups for kind in kinds}) if groups else None

    @property
    def is_overtaken(self) -> bool:
        """Say whether the scheduler has itself sent SIGTERM to every process of the task."""
        return self.signals_every_process and self.is_terminated

    def hear(self, answer: Json) -> None:
        self.is_asked = answer.get("asksKinds") is True
        self.signals_every_process = answer.get("signalsEveryProcess") is True
        if isinstance(turn := answer.get("turn"), int):
            self._turn = turn

    def begin(self) -> None:
        self._stopped_at = self._machine.monotonic()

    def note_seen(self, kinds: Iterable[int] | None) -> None:
        before, self._seen = self._seen, None if kinds is None else sorted(set(kinds))
        if self._seen != before:
            self._machine.wake_up()

    def note_left(self, group: object, kinds: Iterable[int]) -> None:
        before, self._left[group] = self._left.get(group), sorted(set(kinds))
        if self._left[group] != before:
            self._machine.wake_up()

    def turn(self) -> int:
        """Return the last kind of program that may get the signal now."""
        first, given = min(self.kinds or [Kind.NO_HANDLER]), self._turn
        unrivalled = Kind.SAVES if self._config["role"] else Kind.MAY_SAVE
        # If the supervisor is gone, the kinds still go in their order, a second apart.
        unanswered = given is None and self._machine.monotonic() - (self._stopped_at or 0) > first
        alone = self._config["tasks"] == 1 or first <= unrivalled or unanswered
        return max(first if alone else NOBODY, NOBODY if given is None else given)
