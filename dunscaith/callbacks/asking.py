"""Whether this process has been asked to stop, by a signal or by the stop file."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.callbacks import launcher, loader_workers, ranks

VARIABLES = ("JOB_ID", "DONE_FILE", "STOP_FILE", "STOP_SIGNAL")
# The wait between two looks for the stop file, as a multiple of a look's own time, and at most.
REST, LONGEST_REST = 500, 2.0

_asked = False
_next_look = 0.0
# The last signal that was caught, and the handlers that `listen` replaced.
_caught = 0
_replaced: dict[int, Any] = {}


def under_dunscaith() -> bool:
    return any(os.environ.get(f"DISPATCH_{name}") for name in VARIABLES)


def listen_from_the_start() -> None:
    """Not in a child of multiprocessing, which may be a pool's worker that SIGTERM must end."""
    if not under_dunscaith():
        return
    os.register_at_fork(after_in_child=_let_sigterm_kill)
    atexit.register(ranks.await_gloo)
    atexit.register(_ignore_signals)
    loader_workers.protect()
    if multiprocessing.current_process().name == "MainProcess":
        listen()


def listen() -> None:
    """Replaces other handlers, since those of the frameworks exit or start a collective."""
    if threading.current_thread() is threading.main_thread():
        for number in _signals():
            if (handler := signal.signal(number, _note)) is not _note:
                _replaced[number] = handler
        launcher.watch(has_stop_file)


def stop_listening() -> None:
    """Give the signals their usual effect until `listen`, including one that has already come."""
    if threading.current_thread() is threading.main_thread():
        for number, handler in _replaced.items():
            if signal.getsignal(number) is _note:
                signal.signal(number, handler or signal.SIG_DFL)
        if _caught:
            signal.raise_signal(_caught)


def ask() -> None:
    """Stop by the trainer's own wish. The file tells dunscaith that exit 0 is not success."""
    _note()
    if path := os.environ.get("DISPATCH_STOP_FILE"):
        Path(path).touch()


def is_asked(look: bool) -> bool:
    if look and not _asked and time.monotonic() >= _next_look:
        _look()
    return _asked


def _look() -> None:
    global _next_look
    began = time.monotonic()
    if has_stop_file():
        _note()
    now = time.monotonic()
    _next_look = now + min((now - began) * REST, LONGEST_REST)


def has_stop_file() -> bool:
    """Look by a listing, since NFS remembers for up to a minute that a name was absent."""
    if not (path := os.environ.get("DISPATCH_STOP_FILE")):
        return False
    with suppress(OSError):
        return Path(path).name in os.listdir(Path(path).parent)
    return os.path.exists(path)


def _signals() -> set[signal.Signals]:
    named = signal.Signals.__members__.get(os.environ.get("DISPATCH_STOP_SIGNAL", ""))
    wanted = {signal.SIGTERM, signal.SIGUSR1, named or signal.SIGTERM}
    return wanted - {signal.SIGKILL, signal.SIGSTOP}


def _note(number: int = 0, _: object = None) -> None:
    global _asked, _caught
    _asked, _caught = True, number or _caught


def _let_sigterm_kill() -> None:
    if signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _ignore_signals() -> None:
    """Python drops its handlers before it unloads the modules, which with torch is slow."""
    for number in _signals():
        if signal.getsignal(number) is _note:
            signal.signal(number, signal.SIG_IGN)
