"""How an attempt's training ends: all ranks agree to stop, or it is done."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dunscaith.callbacks import asking, ranks

# A rank's vote, of which the highest wins. RESTING also spares the next call its vote.
RESTING, GOING_ON, STOPPING = range(3)
# Seconds. After a step that is shorter, a vote is a noticeable share of it.
SHORT_STEP = 0.5

# The done file is a callback's guess, which more training proves wrong.
_presumed = False
_resting, _called_at = False, -math.inf
# The step that this rank first found in each directory, where the ranks could not choose together.
found_alone: dict[str, int | None] = {}
_compared = False


def should_stop() -> bool:
    """Whether to save and exit now. Every rank must call it at the same step, and gets the same
    answer. Outside dunscaith it is False."""
    global _resting, _called_at
    if not asking.under_dunscaith():
        return False
    short = time.monotonic() - _called_at < SHORT_STEP and not ranks.is_alone()
    result = GOING_ON if _resting else _vote(RESTING if short else GOING_ON)
    _resting, _called_at = result == RESTING, time.monotonic()
    return result == STOPPING


def agree_to_stop() -> bool:
    """With a vote at every call, for a callback that short and long steps call in turn."""
    return _vote(GOING_ON) == STOPPING


def _vote(unless_asked: int) -> int:
    asking.listen()
    _show_that_this_process_saves()
    compare_found_steps()
    result = ranks.largest(STOPPING if asking.is_asked(look=ranks.is_first()) else unless_asked)
    if result == STOPPING:
        doubt_done()
        if ranks.is_first():
            # A signal that was sent by hand has passed dunscaith by, and exit 0 is no success.
            with suppress(OSError):
                asking.ask()
    return result


@functools.cache
def _show_that_this_process_saves() -> None:
    """Keep a named file open, by which dunscaith stops this process before those that serve it."""
    with suppress(OSError, AttributeError):  # not every Python has memfd_create
        os.memfd_create("dunscaith-saves")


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
    """Let a stop signal end a training that nothing would save, and hold the done mark back."""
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
    """Have rank 0 do something at its exit, if the job is then done and nothing was raised."""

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
    """Say that training is complete, so that exit 0 is success even after a stop. One rank may
    call it, or all."""
    global _presumed
    _presumed = False
    if path := os.environ.get("DISPATCH_DONE_FILE"):
        Path(path).touch()


def presume_done() -> None:
    global _presumed
    if ranks.is_first():
        mark_done()
        _presumed = True


def doubt_done() -> None:
    global _presumed
    if _presumed:
        _remove_done_file()
    _presumed = False


def leave(step: int) -> NoReturn:
    """Exit with all other ranks, as an attempt that is not done."""
    if ranks.is_first():
        _remove_done_file()
        say(f"stopped after step {step}")
    ranks.wait_for_all()
    atexit.register(ranks.disband)
    sys.exit(0)


def say(message: str) -> None:
    print(f"dunscaith: {message}", file=sys.stderr, flush=True)


def _remove_done_file() -> None:
    if path := os.environ.get("DISPATCH_DONE_FILE"):
        Path(path).unlink(missing_ok=True)
