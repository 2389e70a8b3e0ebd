"""Lets all ranks agree to stop, and marks an attempt's training as done."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dunscaith.hooks import asking, ranks
from dunscaith.hooks.channel import say

# A rank's vote, of which the highest wins. RESTING means "go on, and skip the next vote".
RESTING, GOING_ON, STOPPING = range(3)
# Seconds. After a step shorter than this, a vote would be a noticeable share of the step's time.
SHORT_STEP = 0.5
# A callback votes after each of its first steps, which says little about the length of the others.
FIRST_STEPS = 20

# Whether the done file is only a callback's guess, which further training withdraws.
_presumed = False
# The step that this rank first found in each directory, where the ranks could not choose together.
found_alone: dict[str, int | None] = {}
_compared = False
_memory_file: int | None = None


class Stops:
    """How a training learns of a stop and ends, if its script has asked for that."""

    def __init__(self, steps_before_rest: int = FIRST_STEPS) -> None:
        self._votes_left, self._resting, self._called_at = steps_before_rest, False, -math.inf
        self._carried: int | None = None

    def agree(self) -> bool:
        """Tell whether to stop. Every rank must call this, and gets the same answer."""
        return self.vote(GOING_ON) == STOPPING

    def agree_after_step(self) -> bool:
        """Do as `agree` does, but after short steps vote only at every other call."""
        if (carried := self._carried) is not None:
            self._carried = None
            return carried == STOPPING
        self._votes_left -= 1
        short = time.monotonic() - self._called_at < SHORT_STEP and not ranks.is_alone()
        may_rest = short and self._votes_left < 0
        result = GOING_ON if self._resting else self.vote(RESTING if may_rest else GOING_ON)
        self._resting, self._called_at = result == RESTING, time.monotonic()
        return result == STOPPING

    def vote(self, unless_asked: int) -> int:
        """Return the highest vote of all ranks."""
        return self._act_on(ranks.largest(self.own_vote(unless_asked)))

    def own_vote(self, unless_asked: int) -> int:
        """Return STOPPING if this rank is asked to stop. Every rank must call this."""
        asking.listen()
        show_that_this_process_saves()
        compare_found_steps()
        return STOPPING if asking.is_asked(look=ranks.is_first()) else unless_asked

    def carry(self, result: int) -> None:
        """Take the result of a vote that went with another collective, for the step's end."""
        self._carried = self._act_on(result)

    def _act_on(self, result: int) -> int:
        if result == STOPPING:
            doubt_done()
            if ranks.is_first():
                # dunscaith has not seen a signal that was sent by hand, so write the stop file.
                # Otherwise exit 0 would count as a success.
                with suppress(OSError):
                    asking.ask()
        return result

    def listen(self, surely: bool = True) -> None:
        """Catch the stop signals, or leave them fatal until a vote if none is sure to come."""
        if surely:
            asking.listen()
        else:
            asking.stop_listening()

    def ask(self) -> None:
        asking.ask()

    def leave(self, step: int) -> NoReturn:
        """Exit 0 together with all other ranks, without the done file."""
        if ranks.is_first():
            remove_done_file()
            say(f"stopped after step {step}")
        ranks.wait_for_all()
        atexit.register(ranks.disband)
        sys.exit(0)

    def finish(self, is_complete: bool) -> None:
        """Note that training has ended by itself."""
        presume_done()

    def close(self) -> None:
        """Undo what was changed for this training, however it has ended."""


_own_loop = Stops(steps_before_rest=0)


def should_stop() -> bool:
    """Tell whether to save and exit now.

    Every rank must call this at the same step, and gets the same answer. Outside dunscaith the
    answer is False.
    """
    return asking.under_dunscaith() and _own_loop.agree_after_step()


def show_that_this_process_saves() -> None:
    """Hold a named file open, which tells the shim to stop this process before its helpers."""
    global _memory_file
    if _memory_file is None:
        with suppress(OSError, AttributeError):  # not every Python has memfd_create
            _memory_file = os.memfd_create("dunscaith-saves")


def hide_that_this_process_saves() -> None:
    global _memory_file
    if _memory_file is not None and not asking.is_imported:
        with suppress(OSError):
            os.close(_memory_file)
        _memory_file = None


def compare_found_steps() -> None:
    """Fail on all ranks if they have found different checkpoints. Only the first call checks."""
    global _compared
    if _compared or ranks.is_alone():
        return
    _compared, found = True, ranks.gather(found_alone)
    # By position, since each node may have its own name for a directory.
    if len({len(each) for each in found}) == 1:
        for index, directory in enumerate(found_alone):
            steps = (list(each.values())[index] for each in found)
            require_one_step(dict(enumerate(steps)), directory)


def require_one_step(steps: dict[int, int | None], where: object) -> None:
    """Raise an error unless all these ranks would resume from the same step."""
    by_step = {step: rank for rank, step in reversed(steps.items())}
    if len(by_step) > 1:
        views = sorted((rank, f"step {step}" if step else "none") for step, rank in by_step.items())
        said = ", ".join(f"rank {rank} finds {step}" for rank, step in views)
        raise RuntimeError(
            f"the ranks see different checkpoints in {where} ({said}); "
            "keep them on a file system that all nodes share"
        )


@contextmanager
def training_without_callback() -> Iterator[None]:
    """Let a stop signal end a training that nothing would save, and withhold the done file."""
    if not asking.is_imported:
        yield
        return
    presumed = _presumed
    doubt_done()
    asking.stop_listening()
    try:
        yield
    finally:
        asking.listen()
    if presumed and not asking.has_stop_file():
        presume_done()


def at_success(action: Callable[[], None]) -> None:
    """Have rank 0 run an action at its exit, if the job is then done and nothing was raised."""

    def act() -> None:
        with suppress(OSError):
            done = os.path.exists(os.environ.get("DISPATCH_DONE_FILE", ""))
            if done and not hasattr(sys, "last_value"):
                action()

    if ranks.is_first():
        atexit.register(act)


def job_id() -> str:
    return os.environ.get("DISPATCH_JOB_ID", "job")


def mark_done() -> None:
    """Mark training as complete, so that exit 0 is a success even after a stop.

    One rank may call this, or all.
    """
    global _presumed
    _presumed = False
    if path := os.environ.get("DISPATCH_DONE_FILE"):
        Path(path).touch()


def presume_done() -> None:
    """Create the done file at the end of a training, until `doubt_done` withdraws it."""
    global _presumed
    if ranks.is_first():
        mark_done()
        _presumed = True


def doubt_done() -> None:
    """Remove the done file if only `presume_done` has created it."""
    global _presumed
    if _presumed:
        remove_done_file()
    _presumed = False


def die(code: int) -> NoReturn:
    """End at once, as a signal would, so that no `finally` of the script's takes it for the end."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def remove_done_file() -> None:
    if path := os.environ.get("DISPATCH_DONE_FILE"):
        Path(path).unlink(missing_ok=True)
