"""How an attempt's training ends: all ranks agree to stop, or it is done."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path
from typing import NoReturn

from dunscaith.callbacks import asking, ranks

# The done file is a callback's guess, which more training proves wrong.
_presumed = False


def should_stop() -> bool:
    """Whether to save and exit now. Every rank must call it at the same step, and gets the same
    answer. Outside dunscaith it is False."""
    if not asking.under_dunscaith():
        return False
    asking.listen()
    stop = bool(ranks.largest(int(asking.is_asked(look=ranks.is_first()))))
    if stop:
        doubt_done()
    return stop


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
