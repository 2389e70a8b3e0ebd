"""Turns a call into a job, and the calls of a `map` into a sweep."""

import concurrent.futures
import math
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER
from dunscaith.errors import BadInputError
from dunscaith.functions import poller
from dunscaith.functions.archive import pack
from dunscaith.functions.future import JobFuture, cancel_unstarted
from dunscaith.functions.template import Template
from dunscaith.functions.worker import call_each
from dunscaith.spec.job import Job
from dunscaith.spec.sweep import MOST_MEMBERS

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs functions as jobs. `job` is a mapping or a job file, with a job's keys but no `command`.

    The keywords are those of `load` and `submit`.
    """

    def __init__(
        self,
        job: api.Source | None = None,
        *,
        set: Mapping[str, object] = {},
        retry: Sequence[str] = (),
        root: api.Place | None = None,
        adapter: str = DEFAULT_ADAPTER,
        accept_unenforced: Collection[int] = (),
        accept_unverified: Collection[int] = (),
        warn: api.Warn = warnings.warn,
    ) -> None:
        self._template, self._warn = Template({} if job is None else job, set, retry), warn
        self._root = api.root_directory(root)
        self._submit = partial(
            api.submit,
            root=self._root,
            adapter=adapter,
            accept_unenforced=accept_unenforced,
            accept_unverified=accept_unverified,
            warn=warn,
        )
        self._futures: WeakSet[JobFuture[Any]] = WeakSet()  # the poller holds the unfinished ones
        self._submitting, self._is_shut_down = threading.RLock(), False

    def __repr__(self) -> str:
        with self._submitting:
            return f"<Executor with {sum(not each.done() for each in self._futures)} unfinished>"

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """Queue a job that calls `fn`, and return its future."""
        job = self._template.job(_name(fn))
        [future] = self._start(job, pack(partial(fn, *args, **kwargs), (), job.file.work_dir))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> "Values[T]":
        """Queue a sweep with a member for each `chunksize` calls, and iterate over their values."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        name, calls = _name(fn), list(zip(*iterables, strict=False))
        if not calls:
            self._refuse_if_shut_down()
            return Values(self._root, [], deadline, is_chunked=False)
        size = max(chunksize, math.ceil(len(calls) / MOST_MEMBERS))
        function: Callable[..., object] = fn
        if size > 1:
            if self._template.job(name).file.checkpoint:
                raise BadInputError(
                    f"the {size} calls of each member would share its checkpoint; remove that, or "
                    f"map at most {MOST_MEMBERS:,} items with a chunksize of 1"
                )
            if size > chunksize:
                self._warn(f"a sweep has at most {MOST_MEMBERS:,} members, so chunksize is {size}")
            function = partial(call_each, fn)
            calls = [tuple(calls[at : at + size]) for at in range(0, len(calls), size)]
        sweep = self._template.sweep(name, len(calls))
        futures = self._start(sweep, pack(function, calls, sweep.file.work_dir))
        return Values(self._root, futures, deadline, is_chunked=size > 1)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Without `wait`, the jobs go on and their futures are still set."""
        with self._submitting:
            self._is_shut_down = True
            futures = list(self._futures)
        if cancel_futures:
            cancel_unstarted(futures, whole_sweeps=True)
        for future in futures if wait else ():
            future.join()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Wait for the jobs, unless Ctrl-C or `sys.exit` is ending the program."""
        self.shutdown(wait=kind is None or issubclass(kind, Exception))

    def _start(self, job: Job, archive: bytes) -> list[JobFuture[Any]]:
        with self._submitting:
            self._refuse_if_shut_down()
            futures = poller.futures(self._submit(job, function=archive), root=self._root)
            self._futures.update(futures)
        return futures

    def _refuse_if_shut_down(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")


class Values(Iterator[T], api.Submitted):
    """The values of a `map`, in order. `id` is its sweep's, and `futures` are its members'.

    As in the standard library, an exception or a timeout cancels the calls that have not started.
    """

    def __init__(
        self, root: Path, futures: list[JobFuture[Any]], deadline: float | None, is_chunked: bool
    ) -> None:
        self.root, self.futures, self.id = root, futures, futures[0].sweep if futures else None
        self._deadline, self._is_chunked = deadline, is_chunked
        self._position, self._ready = 0, list[T]()

    def __repr__(self) -> str:
        done = sum(each.done() for each in self.futures)
        return f"<Values of sweep {self.id}, {done} of {len(self.futures)} done>"

    def __next__(self) -> T:
        """Return the next value. After Ctrl-C, the next call waits for the same one."""
        if not self._ready:
            if self._position == len(self.futures):
                raise StopIteration
            value = self._result(self.futures[self._position])
            self._ready = value[::-1] if self._is_chunked else [value]
            self._position += 1
        return self._ready.pop()

    def _result(self, future: JobFuture[Any]) -> Any:
        try:
            return future.result(self._deadline and self._deadline - time.monotonic())
        except Exception as error:
            self._position = len(self.futures)
            cancel_unstarted(self.futures, whole_sweeps=True)
            if isinstance(error, StopIteration):  # which would pass for the end of the values
                raise RuntimeError("the function raised StopIteration") from error
            raise


def _name(function: object) -> str:
    if not callable(function):
        raise TypeError(f"{type(function).__name__!r} object is not callable")
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
