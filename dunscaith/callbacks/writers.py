"""Waits for the writing that a save has left to the background."""

from __future__ import annotations

import gc
import io
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from dunscaith.callbacks import files
from dunscaith.callbacks.wrapping import wrapped

# Seconds without a write, after which a thread or process is taken for a service that stays, and
# an open file for one that was left open.
IDLE_WRITER, IDLE_FILE = 20.0, 1.0
# Seconds without a write, after which one that is surely a writer has hung, and the save fails.
HUNG_WRITER = 600.0


@contextmanager
def awaited(staged: Path) -> Iterator[None]:
    """Wait after the block for the tasks, threads and processes that it has started."""
    tasks: list[tuple[Future[Any], bool]] = []
    running: list[Callable[[], bool]] = []
    surely_writing: list[Callable[[], bool]] = []
    owner, submitting = threading.current_thread(), False

    def is_ours() -> bool:
        return threading.current_thread() is owner and not submitting

    def submit(original: Any, pool: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal submitting
        if not is_ours():
            return original(pool, call, *args, **kwargs)
        submitting = True  # the pool's own threads and processes never end
        try:
            future = original(pool, call, *args, **kwargs)
        finally:
            submitting = False
        tasks.append((future, str(getattr(call, "__module__", "")).startswith("torch.")))
        return future

    def start(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        is_program = isinstance(worker, subprocess.Popen)
        given = [args, kwargs, getattr(worker, "_args", ()), getattr(worker, "_kwargs", ())]
        is_sure = _mentions(given, staged) or not (is_program or worker.daemon)
        original(worker, *args, **kwargs)
        if is_ours() and not type(worker).__module__.startswith("tqdm"):
            is_alive = (lambda: worker.poll() is None) if is_program else worker.is_alive
            (surely_writing if is_sure else running).append(is_alive)

    with ExitStack() as stack:
        for pool in (ThreadPoolExecutor, ProcessPoolExecutor):
            stack.enter_context(wrapped(pool, "submit", submit))
        for kind in (threading.Thread, BaseProcess):
            stack.enter_context(wrapped(kind, "start", start))
        stack.enter_context(wrapped(subprocess.Popen, "__init__", start))
        yield
    # The block may have handled the failure of a task that has ended, but not of `async_save`.
    for future in [future for future, of_torch in tasks if of_torch or not future.done()]:
        future.result()
    if not _wait_while(lambda: any(map(_is_running, surely_writing)), staged, HUNG_WRITER):
        raise RuntimeError(
            f"a thread or process that began in the save has written nothing to {staged} for "
            f"{HUNG_WRITER:.0f} s, so nothing is saved; start what is to stay before the block"
        )
    _wait_while(lambda: any(map(_is_running, running)), staged, IDLE_WRITER)
    _wait_while(lambda: bool(_open_files(staged)), staged, IDLE_FILE)
    if descriptors := _open_files(staged):
        _flush(descriptors)


def _mentions(value: object, staged: Path, depth: int = 3) -> bool:
    """Say whether arguments name the stage, or a file in it."""
    if isinstance(value, (str, Path)):
        return str(staged) in str(value)
    parts = [*value.values()] if isinstance(value, dict) else value
    if not (depth and isinstance(parts, (list, tuple))):
        return False
    return any(_mentions(each, staged, depth - 1) for each in parts)


def _is_running(test: Callable[[], bool]) -> bool:
    with suppress(ValueError):  # a process that has been closed
        return test()
    return False


def _wait_while(is_busy: Callable[[], bool], staged: Path, idle: float) -> bool:
    """Return False if it is still busy after so many seconds without a write."""
    written, limit = -1, 0.0
    while is_busy():
        with suppress(OSError):
            size = sum(1 + path.stat().st_size for path in files.under(staged))
            if size != written:
                written, limit = size, time.monotonic() + idle
        if written >= 0 and time.monotonic() > limit:
            return False
        time.sleep(0.1)
    return True


def _open_files(staged: Path) -> set[int]:
    real, links = Path(os.path.realpath(staged)), Path("/proc/self/fd").glob("*")
    return {int(link.name) for link in links if real in Path(os.path.realpath(link)).parents}


def _flush(descriptors: set[int]) -> None:
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(ValueError):  # closed, or not a file's
                if each.fileno() in descriptors:
                    each.flush()
                    os.fsync(each.fileno())
