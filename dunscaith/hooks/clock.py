"""Says when a training is due for a save that its script has not asked for."""

from __future__ import annotations

import json
import math
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import channel, ranks, settings, tally

# The saves take at most this share of the time, and are at least so many seconds apart.
LARGEST_SHARE, SHORTEST_INTERVAL = 0.02, 60
# The seconds between faults, until the supervisor has worked them out from the record root.
BETWEEN_FAULTS = 12 * 3600
# Until a save has been timed, it is taken to write so many bytes in a second.
BYTES_PER_SECOND = 500e6
# The ranks agree at least once in so many steps whether a save is due.
MOST_SKIPPED = 20
# A save needs room for itself, for the next, and for one of the script's own.
COPIES = 3


def best_interval(save: float, between_faults: float) -> float:
    """Return the seconds between saves at which saving and redoing together cost least."""
    return max(math.sqrt(2 * save * between_faults), save / LARGEST_SHARE, SHORTEST_INTERVAL)


def checkpoint_size(model: Any) -> int:
    """Estimate a checkpoint's bytes, with two floats of the optimizer's for each trained weight."""
    with suppress(ValueError):  # a lazy module has no size yet
        return sum(
            getattr(each, "ds_numel", each.numel()) * (each.element_size() + 8 * each.requires_grad)
            for each in model.parameters()
        )
    return 0


class Clock:
    """`size` is a checkpoint's in bytes, and `directory` where it goes, if those are known."""

    def __init__(self, size: int = 0, directory: Path | None = None) -> None:
        found = settings.read()
        self._size, self._directory, self._settings = size, directory, found
        self._is_on = bool(found and found.save_every != 0)
        self._history: dict[str, float] = {}
        # When the last save was due, and how long it was until the next call.
        self._due_at = self._agreed_at = time.monotonic()
        self._after_due, self._was_due = 0.0, False
        # The calls until the ranks next agree, and those since they last did.
        self._left = self._skipped = 1

    def is_due(self, is_ready: bool = True) -> bool:
        """Tell whether to save now. Every rank must call this, and gets the same answer."""
        self._left -= 1
        if not self._is_on or self._left > 0:
            return False
        now = time.monotonic()
        if self._was_due:
            self._after_due = now - self._due_at
        calls = self._calls_until_due(now) if ranks.is_first() else 0
        self._left = ranks.largest(max(calls, int(not is_ready)))
        self._was_due, self._skipped, self._agreed_at = not self._left, self._left or 1, now
        if self._was_due:
            self._due_at = now
        return self._was_due

    def turn_off(self, reason: object) -> None:
        """Make no more saves. Every rank must call this, or at least the first."""
        channel.note(f"they have stopped saving by the clock: {reason}")
        self._settings = None

    def _calls_until_due(self, now: float) -> int:
        if not (found := self._settings):
            return MOST_SKIPPED
        last = max(self._due_at, tally.latest.saved_at if tally.latest else 0)
        left = last + (found.save_every or self._interval(found, now - last)) - now
        if left > 0:
            pace = max(now - self._agreed_at, 1e-3) / self._skipped
            return max(min(int(left / pace / 2), MOST_SKIPPED, 2 * self._skipped), 1)
        if not self._has_room():
            self.turn_off(f"{self._directory} has too little free space")
            return MOST_SKIPPED
        return 0

    def _interval(self, found: settings.Settings, age: float) -> float:
        if age > SHORTEST_INTERVAL / 2 and not self._history:
            with suppress(OSError, ValueError):
                self._history = json.loads(Path(found.history).read_bytes())
        timed = tally.latest.longest(tally.SAVE) if tally.latest else 0
        save = timed or self._after_due or self._history.get("longestSave")
        between = self._history.get("betweenFaults", BETWEEN_FAULTS)
        return best_interval(save or self._size / BYTES_PER_SECOND or 1, between)

    def _has_room(self) -> bool:
        if self._directory:
            with suppress(OSError):
                return shutil.disk_usage(self._directory).free > COPIES * self._size
        return True


_own_loop: Clock | None = None


def should_save() -> bool:
    """Tell whether a save is due, at the interval that loses least.

    Every rank must call this at the same step, and gets the same answer. Outside dunscaith the
    answer is False.
    """
    global _own_loop
    _own_loop = _own_loop or Clock()
    return _own_loop.is_due()
