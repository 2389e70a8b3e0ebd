"""Lets a launcher's SIGTERM end this rank when another rank of the node has crashed.

That signal is no request to save. A rank that is blocked in a collective would never act on it, and
the launcher would wait 30 s before it killed the rank and reported the crash.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dunscaith.hooks.watch import save_what_can_be

# For torchrun and deepspeed: a variable that marks their ranks, and the variable that holds the
# number of ranks on the node.
MARKS = {"TORCHELASTIC_RUN_ID": "LOCAL_WORLD_SIZE", "CROSS_RANK": "LOCAL_SIZE"}
# Seconds. Where the scheduler signals every process, the stop file comes just after the signal.
STOP_FILE_WAIT = 0.5

# The process in which `watch` has run, and the one in which the thread of `on_sigterm` runs.
_watching_in = _waking_in = 0
_actions: set[Callable[[], None]] = set()


def watch(has_stop_file: Callable[[], bool]) -> None:
    """End this rank at a SIGTERM that comes when another of the launcher's ranks has exited."""
    global _watching_in
    if _watching_in == os.getpid():
        return
    _watching_in = os.getpid()
    launcher, started = _find()

    def end_after_crash() -> None:
        if len(children(launcher)) < started:
            time.sleep(STOP_FILE_WAIT)
            if not has_stop_file():
                save_what_can_be()
                os._exit(128 + signal.SIGTERM)

    if started > 1:
        on_sigterm(end_after_crash)


def on_sigterm(action: Callable[[], None]) -> None:
    """Have a thread run an action at each SIGTERM, even if the main thread is blocked."""
    global _waking_in
    if _waking_in == os.getpid():
        _actions.add(action)
        return
    _waking_in = os.getpid()
    _actions.clear()
    _actions.add(action)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(taken)  # an event loop owns the wake-up descriptor
        return
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def run() -> None:
        while numbers := os.read(reading, 64):
            for each in list(_actions) if signal.SIGTERM in numbers else ():
                each()

    threading.Thread(target=run, name="dunscaith-launcher", daemon=True).start()


def children(parent: int) -> set[int]:
    """Find the living children of a process."""
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return {pid for pid in pids if _parent(pid) == parent}


def _find() -> tuple[int, int]:
    """Return the launcher's process id, and how many processes it has started on this node."""
    if parent := multiprocessing.parent_process():
        return parent.pid or 0, len(children(parent.pid or 0))
    for mark, size in MARKS.items():
        pid = os.getpid()
        while f"\0{mark}=" in "\0" + _read(pid, "environ"):
            pid = _parent(pid)
        if pid not in (0, os.getpid()) and os.environ.get(size, "").isdecimal():
            return pid, max(int(os.environ[size]), len(children(pid)))
    return 0, 0


def _parent(pid: int) -> int:
    """Return a process's parent, or 0 if the process has ended."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields and fields[0] != "Z" else 0


def _read(pid: int, name: str) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""
