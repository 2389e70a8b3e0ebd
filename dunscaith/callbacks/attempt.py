"""How an attempt's training ends: all ranks agree to stop, or it is done."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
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
    result = ranks.largest(STOPPING if asking.is_asked(look=ranks.is_first()) else unless_asked)
    if result == STOPPING:
        doubt_done()
    return result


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
