"""Counts one training's steps, and the seconds that it spends in each phase."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dunscaith.hooks import channel, ranks, watch

START_UP, STEP, EVALUATION, SAVE = "start-up", "step", "evaluation", "save"

# The training of a framework that is under way, during which `loop` counts nothing.
current: Tally | None = None
# The training that was shown last, of a framework or not.
latest: Tally | None = None


class Tally:
    """The figures of `policy.training.Training`, which says what they mean."""

    def __init__(self, name: str, owner: object = None, is_sure: bool = False) -> None:
        """`is_sure` says that the framework that is its `owner` will report the steps."""
        self.owner, self._is_sure = owner, is_sure
        self._figures: dict[str, Any] = {
            "id": os.urandom(6).hex(),
            "name": name,
            "phase": START_UP,
            **dict.fromkeys(("first", "last", "timedSteps", "rank"), 0),
            **dict.fromkeys(("stepSeconds", "evaluationSeconds", "saveSeconds"), 0.0),
            "activeAt": 0.0,
            "longest": {},
            # Only for this node: whether its end will be seen, and when the phase began.
            "isSure": is_sure,
            "since": time.time(),
        }
        self.is_shown = self._is_past_forward = False
        # By the monotonic clock.
        self.saved_at = 0.0
        # When the time was last added to a phase, and the seconds of the step that is under way.
        self._counted_at, self._in_step = time.time(), 0.0

    @property
    def name(self) -> str:
        return str(self._figures["name"])

    @property
    def first(self) -> int:
        return int(self._figures["first"])

    @property
    def last(self) -> int:
        return int(self._figures["last"])

    @property
    def is_counting(self) -> bool:
        return self._is_sure or self.is_shown

    def is_in(self, phase: str) -> bool:
        return bool(self._figures["phase"] == phase)

    def longest(self, phase: str) -> float:
        return float(self._figures["longest"].get(phase, 0))

    def rename(self, name: str) -> None:
        self._figures["name"] = name

    def begin(self, first: int, total: float | None = None) -> None:
        """Start the count at the step that has been resumed."""
        self._figures.update(first=int(first), last=int(first), activeAt=time.time())
        self._figures["since"] = time.time()
        self._figures.update(timedSteps=0, stepSeconds=0.0)
        self._figures.pop("firstAt", None)
        if total and 0 < total < math.inf:
            self._figures["total"] = int(total)

    def show(self) -> None:
        """Let the shim see this training from now on."""
        global latest
        if not self.is_shown:
            self.is_shown, self._figures["rank"] = True, ranks.launched_rank()
            channel.connect()
            channel.trainings.append(self._figures)
            latest = self
            watch.forward_times.clear()
            watch.start()
        channel.show()

    def step(self, number: int) -> None:
        """Note that a step is complete. The first is not timed, since it warms everything up."""
        figures, number = self._figures, int(number)
        if number <= figures["last"]:
            return
        now = time.time()
        seconds = self._in_step + now - self._counted_at
        self._note_length(STEP if "firstAt" in figures else START_UP, seconds)
        if "firstAt" in figures:
            figures["stepSeconds"] += seconds
            figures["timedSteps"] += number - figures["last"]
        else:
            figures["firstAt"] = now
        figures["last"], figures["phase"], self._in_step = number, STEP, 0.0
        figures["lastAt"] = figures["activeAt"] = figures["since"] = self._counted_at = now
        self._is_past_forward = False
        channel.show()

    def end_forward(self) -> None:
        """Time the step so far. After the backward pass, the ranks have waited for each other."""
        if not self._is_past_forward:
            self._is_past_forward = True
            watch.forward_times.append(self._in_step + time.time() - self._counted_at)

    def enter(self, phase: str) -> str:
        """Add the time so far to the current phase, change to another, and return the old one."""
        figures, now = self._figures, time.time()
        before, seconds = str(figures["phase"]), now - self._counted_at
        if before in (EVALUATION, SAVE):
            figures[f"{before}Seconds"] += seconds
            figures["activeAt"] = now
            self._note_length(before, seconds)
        else:
            self._in_step += seconds
        figures["phase"] = phase
        figures["since"] = self._counted_at = now
        channel.show()
        return before

    def abandon_phase(self) -> None:
        """Count the time of the current phase as a step's."""
        self._figures["phase"] = STEP

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        before = self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    def saved(self) -> None:
        """Note that the last step can be resumed."""
        self._figures.update(saved=self.last, savedAt=time.time())
        self.saved_at = time.monotonic()
        channel.show()

    def rescued(self, step: int) -> None:
        self.step(step)
        self._figures.update(saved=step, rescued=step)
        channel.show()

    def finish(self) -> None:
        self._figures["finished"] = True
        channel.show()

    def leave(self) -> None:
        """Note that the program has left the training, finished or not."""
        self._figures["hasLeft"] = True
        channel.show()

    def _note_length(self, phase: str, seconds: float) -> None:
        self._figures["longest"][phase] = max(self.longest(phase), seconds)


@contextmanager
def counting(name: str, owner: object, is_sure: bool) -> Iterator[Tally]:
    """Make a tally the current one for a framework's training."""
    global current
    outer, own = current, Tally(name, owner, is_sure)
    current = own
    try:
        yield own
        own.finish()
    finally:
        own.leave()
        current = outer
