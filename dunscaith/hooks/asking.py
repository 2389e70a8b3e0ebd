"""Tracks whether this process has been asked to stop, by a signal or by the stop file."""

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

from dunscaith.hooks import launcher, loader_workers, ranks

VARIABLES = ("JOB_ID", "DONE_FILE", "STOP_FILE", "STOP_SIGNAL")
# The interval between two polls for the stop file is this multiple of a poll's own duration, but at
# most so many seconds.
POLL_FACTOR, LONGEST_POLL_INTERVAL = 500, 2.0

# Whether the script itself has imported the callbacks.
is_imported = False
_asked = False
_next_poll = 0.0
# The last signal that was caught, and the handlers that `listen` replaced.
_caught = 0
_replaced: dict[int, Any] = {}


def under_dunscaith() -> bool:
    return any(os.environ.get(f"DISPATCH_{name}") for name in VARIABLES)


def listen_from_the_start() -> None:
    """Catch the stop signals from the moment of import, if this process runs under dunscaith.

    A child of multiprocessing does not listen, since it may be a pool's worker that SIGTERM must
    end.
    """
    global is_imported
    if not under_dunscaith():
        return
    is_imported = True
    os.register_at_fork(after_in_child=_let_sigterm_kill)
    atexit.register(ranks.await_gloo)
    atexit.register(_ignore_signals)
    loader_workers.protect()
    if multiprocessing.current_process().name == "MainProcess":
        listen()


def listen() -> None:
    """Catch the stop signals.

    This replaces the frameworks' own handlers, since those exit or start a collective.
    """
    if threading.current_thread() is threading.main_thread():
        for number in _signals():
            if (handler := signal.signal(number, _on_stop)) is not _on_stop:
                _replaced[number] = handler
        launcher.watch(has_stop_file)


def stop_listening() -> None:
    """Restore the signals' handlers until `listen`, and raise any signal already caught again."""
    if threading.current_thread() is threading.main_thread():
        for number, handler in _replaced.items():
            if signal.getsignal(number) is _on_stop:
                signal.signal(number, handler or signal.SIG_DFL)
        if _caught:
            signal.raise_signal(_caught)


def ask() -> None:
    """Request a stop from inside the trainer.

    The stop file tells dunscaith that exit 0 is not a success.
    """
    _on_stop()
    if path := os.environ.get("DISPATCH_STOP_FILE"):
        Path(path).touch()


def is_asked(look: bool) -> bool:
    """Tell whether a stop was requested. With `look`, also poll the stop file when due."""
    if look and not _asked and time.monotonic() >= _next_poll:
        _poll_stop_file()
    return _asked


def _poll_stop_file() -> None:
    global _next_poll
    began = time.monotonic()
    if has_stop_file():
        _on_stop()
    now = time.monotonic()
    _next_poll = now + min((now - began) * POLL_FACTOR, LONGEST_POLL_INTERVAL)


def has_stop_file() -> bool:
    """Tell whether the stop file exists.

    This lists the directory, since NFS remembers for up to a minute that a name was absent.
    """
    if not (path := os.environ.get("DISPATCH_STOP_FILE")):
        return False
    with suppress(OSError):
        return Path(path).name in os.listdir(Path(path).parent)
    return os.path.exists(path)


def stop_signal() -> signal.Signals:
    named = signal.Signals.__members__.get(os.environ.get("DISPATCH_STOP_SIGNAL", ""))
    return named if named and named not in (signal.SIGKILL, signal.SIGSTOP) else signal.SIGTERM


def _signals() -> set[signal.Signals]:
    return {signal.SIGTERM, signal.SIGUSR1, stop_signal()}


def _on_stop(number: int = 0, _: object = None) -> None:
    global _asked, _caught
    _asked, _caught = True, number or _caught


def _let_sigterm_kill() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_stop:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _ignore_signals() -> None:
    """Ignore the stop signals at exit.

    Python drops its handlers before it unloads the modules, and unloading torch is slow.
    """
    for number in _signals():
        if signal.getsignal(number) is _on_stop:
            signal.signal(number, signal.SIG_IGN)
