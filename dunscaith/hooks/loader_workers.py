"""Keeps a DataLoader's workers alive when the scheduler sends SIGTERM to every process.

torch takes a worker's death for an error, which would fail the step before it is saved.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from dunscaith.hooks.wrapping import wrap

SIGTERM = {signal.SIGTERM}


def protect() -> None:
    """Wrap the start of every process, since torch may not have been imported yet."""
    wrap(multiprocessing.process.BaseProcess, "start", _start)


def _start(start: Any, process: Any) -> None:
    target: Any = getattr(process, "_target", None)
    if getattr(target, "__name__", "") != "_worker_loop" or "torch" not in target.__module__:
        start(process)
        return
    process._target = functools.partial(_work, target)
    # A spawned worker's imports start threads, which must inherit the mask.
    spawns = (process._start_method or multiprocessing.get_start_method()) == "spawn"
    _with_mask(signal.SIG_BLOCK, SIGTERM if spawns else set(), start, process)


def _work(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)
    threading.Thread(target=_exit_with_trainer, daemon=True).start()
    # What the dataset starts must not inherit the mask.
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGTERM))
    unblocked = functools.partial(_with_mask, signal.SIG_UNBLOCK, SIGTERM)
    wrap(subprocess.Popen, "_execute_child", unblocked)
    loop(*args, **kwargs)


def _exit_with_trainer() -> None:
    """Exit at a SIGTERM from the trainer, as torch does.

    After a SIGTERM from anyone else, exit only once the trainer has died.
    """
    trainer, parent = getattr(multiprocessing.parent_process(), "pid", 0), os.getppid()
    sent: signal.struct_siginfo | None = signal.sigwaitinfo(SIGTERM)
    while not (sent and sent.si_pid == trainer) and os.getppid() == parent:
        sent = signal.sigtimedwait(SIGTERM, 0.1)
    os._exit(0)


def _with_mask(how: int, signals: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = signal.pthread_sigmask(how, signals)
    try:
        return call(*args, **kwargs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
