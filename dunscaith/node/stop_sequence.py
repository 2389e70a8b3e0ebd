"""Decides when each of a task's programs may get the stop signal.

Trainers get it first, and the servers that they use get it when the trainers on every node have
exited. Each shim reports which kinds of program it still runs, and the supervisor answers with the
*turn*, which is the last kind that may be signalled.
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


class StopSequence:
    def __init__(self, config: Config, machine: Machine) -> None:
        self._config, self._machine = config, machine
        # The supervisor is about to warn of the time limit, and asks whether anything could save.
        self.is_asked = False
        # Whether the scheduler's SIGTERM reaches every process, and whether the shim has had it.
        self.signals_every_process = self.is_terminated = False
        self._is_packed = "inPlace" in config.get("steps", {})
        # Only a batch job's steps are being stopped, so its script may go on to its next lines.
        self._is_for_steps = False
        # The last kind that the supervisor allows to be signalled.
        self._turn: int | None = None
        self._stopped_at: float | None = None
        # The kinds that run before the stop.
        self._running: list[int] | None = None
        # After the stop, the kinds that are still alive, by the object that is stopping them.
        self._remaining: dict[object, list[int]] = {}

    @property
    def kinds(self) -> list[int] | None:
        """List the kinds of this task's programs, or return None if they are not known yet."""
        if self._stopped_at is None:
            return self._running
        groups = list(self._remaining.values())
        return sorted({kind for kinds in groups for kind in kinds}) if groups else None

    @property
    def scheduler_signalled_all(self) -> bool:
        """Return whether the scheduler has itself sent SIGTERM to every process of the task."""
        return self.signals_every_process and self.is_terminated

    @property
    def spares_script(self) -> bool:
        # A packed script is a step, so the scheduler's SIGTERM need not mean the end of its job.
        return self._is_for_steps and (self._is_packed or not self.is_terminated)

    def read_answer(self, answer: Json) -> None:
        self.is_asked = answer.get("asksKinds") is True
        self.signals_every_process = answer.get("signalsEveryProcess") is True
        self._is_for_steps = answer.get("sparesScript") is True
        if isinstance(turn := answer.get("turn"), int):
            self._turn = turn

    def begin(self) -> None:
        self._stopped_at = self._machine.monotonic()

    def set_running(self, kinds: Iterable[int] | None) -> None:
        """Record the kinds that run before any stop, and send a beat if they have changed."""
        before, self._running = self._running, None if kinds is None else sorted(set(kinds))
        if self._running != before:
            self._machine.wake_up()

    def set_remaining(self, group: object, kinds: Iterable[int]) -> None:
        """Record the kinds that a group of programs still has, and send a beat on a change."""
        before, self._remaining[group] = self._remaining.get(group), sorted(set(kinds))
        if self._remaining[group] != before:
            self._machine.wake_up()

    def turn(self) -> int:
        """Return the last kind of program that may get the signal now."""
        first, given = min(self.kinds or [Kind.NO_HANDLER]), self._turn
        last_immediate = Kind.SAVES if self._config["role"] else Kind.MAY_SAVE
        # If the supervisor is gone, the kinds still go in their order, a second apart.
        unanswered = given is None and self._machine.monotonic() - (self._stopped_at or 0) > first
        may_decide_alone = self._config["tasks"] == 1 or first <= last_immediate or unanswered
        return max(first if may_decide_alone else NOBODY, NOBODY if given is None else given)
