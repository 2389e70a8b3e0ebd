"""Waits for the writes that a save has left to the background, and raises if one fails."""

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
from multiprocessing.pool import ApplyResult, Pool
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import Queue
from typing import Any

from dunscaith.hooks import files
from dunscaith.hooks.wrapping import wrapped

# Seconds without a write, after which a thread or process counts as a long-lived service, and an
# open file as left open by mistake.
IDLE_WRITER, IDLE_FILE = 20.0, 1.0
# Seconds without a write, after which a known writer counts as hung, and the save fails.
HUNG_WRITER = 600.0
# Seconds for which an item that names the stage may lie in a queue that nobody is serving.
UNTAKEN_ITEM = 2.0


@contextmanager
def awaited(staged: Path) -> Iterator[None]:
    """Wait after the block for the tasks, threads and processes that it has started."""
    with ExitStack() as until_written:
        background = _Background(staged, until_written)
        until_written.enter_context(wrapped(threading, "excepthook", background.note_failure))
        with background.watched():
            yield
        background.wait()
    _wait_while(lambda: bool(_open_files(staged)), staged, IDLE_FILE)
    if descriptors := _open_files(staged):
        _flush(descriptors)


class _Background:
    """Tracks the threads, processes and pool tasks that a save starts."""

    def __init__(self, staged: Path, until_written: ExitStack) -> None:
        self._staged, self._owner = staged, threading.current_thread()
        self._until_written = until_written
        self._queues: dict[int, _QueuedWork] = {}
        self._is_submitting = False
        # The pools' tasks whose outcome nobody has looked at, and those of `async_save`.
        self._unseen: list[Any] = []
        self._of_torch: list[Any] = []
        # Threads and processes: those that surely write, those that may, and those that raised.
        self._writers: list[Any] = []
        self._others: list[Any] = []
        self._failed: list[Any] = []

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, names, wrapper in (
                (ThreadPoolExecutor, "submit", self._submit),
                (ProcessPoolExecutor, "submit", self._submit),
                (Pool, "apply_async map_async starmap_async", self._submit),
                (Queue, "put", self._put),
                (Future, "result exception", self._mark_seen),
                (ApplyResult, "get successful", self._mark_seen),
                (threading.Thread, "start", self._start),
                (BaseProcess, "start", self._start),
                (subprocess.Popen, "__init__", self._start),
            ):
                for name in names.split():
                    stack.enter_context(wrapped(owner, name, wrapper))
            yield

    def note_failure(self, report: Any, error: Any) -> None:
        self._failed.append(error.thread)
        report(error)

    def wait(self) -> None:
        """Wait for the writers, and raise any failure that the block has not seen.

        A failure of torch's `async_save` is raised even if the block has seen it.
        """
        staged = self._staged
        writers = [each for each in self._writers if getattr(each, "returncode", None) is None]
        for task in (*self._unseen, *self._of_torch):
            task.result() if isinstance(task, Future) else task.get()
        if not _wait_while(lambda: any(map(_is_running, writers)), staged, HUNG_WRITER):
            raise RuntimeError(
                f"a thread or process that began in the save has written nothing to {staged} for "
                f"{HUNG_WRITER:.0f} s, so nothing is saved; start what is to stay before the block"
            )
        _wait_while(lambda: any(map(_is_running, self._others)), staged, IDLE_WRITER)
        writers += [thread for each in self._queues.values() for thread in [*each.takers]]
        if failed := [each for each in writers if each in self._failed or _exit_code(each)]:
            raise RuntimeError(
                f"{failed[0]} has failed while it wrote {staged}, so nothing is saved"
            )

    def _is_ours(self) -> bool:
        return threading.current_thread() is self._owner and not self._is_submitting

    def _submit(self, original: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_ours():
            return original(pool, *args, **kwargs)
        self._is_submitting = True  # the pool's own threads and processes never end
        try:
            task = original(pool, *args, **kwargs)
        finally:
            self._is_submitting = False
        is_torch = bool(args) and str(getattr(args[0], "__module__", "")).startswith("torch.")
        (self._of_torch if is_torch else self._unseen).append(task)
        return task

    def _put(self, original: Any, queue: Any, /, item: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_ours() and _mentions(item, self._staged, str.startswith):
            if id(queue) not in self._queues:
                self._others.append(work := self._queues.setdefault(id(queue), _QueuedWork()))
                self._until_written.enter_context(wrapped(queue, "_get", work.take))
                self._until_written.enter_context(wrapped(queue, "_qsize", work.come_back))
            self._queues[id(queue)].add(item)
        original(queue, item, *args, **kwargs)

    def _mark_seen(self, original: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(task, *args, **kwargs)
        finally:
            with suppress(ValueError):
                if task.done() if isinstance(task, Future) else task.ready():
                    self._unseen.remove(task)

    def _start(self, original: Any, worker: Any, /, *args: Any, **kwargs: Any) -> None:
        given = [args, kwargs, getattr(worker, "_args", ()), getattr(worker, "_kwargs", ())]
        is_writer = _mentions(given, self._staged) or not getattr(worker, "daemon", True)
        original(worker, *args, **kwargs)
        if self._is_ours() and not type(worker).__module__.startswith("tqdm"):
            (self._writers if is_writer else self._others).append(worker)


class _QueuedWork:
    """Follows a save's items through the queue of a thread that was already running.

    An item is finished when the thread that took it polls the queue again, since few threads call
    `task_done`.
    """

    def __init__(self) -> None:
        self.takers: set[threading.Thread] = set()
        self._waiting: list[int] = []
        self._moved_at = time.monotonic()

    def add(self, item: object) -> None:
        self._moved_at = time.monotonic()
        self._waiting.append(id(item))

    def take(self, original: Any) -> Any:
        if id(item := original()) in self._waiting:
            self.takers.add(threading.current_thread())
            self._waiting.remove(id(item))
        return item

    def come_back(self, original: Any) -> Any:
        if threading.current_thread() in self.takers:
            self._moved_at = time.monotonic()
            self.takers.remove(threading.current_thread())
        return original()

    def is_alive(self) -> bool:
        """Tell whether an item is being worked on, or was queued only a moment ago.

        An item that waits longer is not awaited, since the queue may be a list for later.
        """
        was_waiting = bool(self._waiting)
        is_taken = any(each.is_alive() for each in [*self.takers])
        return is_taken or (was_waiting and time.monotonic() < self._moved_at + UNTAKEN_ITEM)


def _mentions(
    value: object, staged: Path, has: Callable[[str, str], bool] = str.__contains__, depth: int = 3
) -> bool:
    """Tell whether arguments name the staged path, or a file in it."""
    if isinstance(value, (str, Path)):
        return has(str(value), str(staged))
    parts = [*value.values()] if isinstance(value, dict) else value
    if not (depth and isinstance(parts, (list, tuple))):
        return False
    return any(_mentions(each, staged, has, depth - 1) for each in parts)


def _is_running(worker: Any) -> bool:
    with suppress(ValueError):  # a process that has been closed
        return worker.poll() is None if isinstance(worker, subprocess.Popen) else worker.is_alive()
    return False


def _exit_code(worker: Any) -> int | None:
    with suppress(ValueError):
        return getattr(worker, "returncode", None) or getattr(worker, "exitcode", None)
    return None


def _wait_while(is_busy: Callable[[], bool], staged: Path, idle: float) -> bool:
    """Wait while `is_busy`. Return False once `idle` seconds have passed without a write."""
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
