"""The future of a function's job."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from dunscaith.api import Submitted
from dunscaith.functions.cancelling import Canceller

T = TypeVar("T")


class JobFuture(Future[T], Submitted):
    """The outcome of a job, or of one member of a sweep. It is running from its first attempt."""

    def __init__(
        self, root: Path, job_id: str | None, sweep: str | None = None, index: int | None = None
    ) -> None:
        super().__init__()
        self.root, self.id, self.sweep, self.index = root, job_id, sweep, index
        # Held while the state changes, and so while the callbacks run.
        self._changing = threading.RLock()
        # Set before a cancel is recorded, since the poller may see that first.
        self._is_unwanted = False

    def __repr__(self) -> str:
        state = "running" if self.running() else "cancelled" if self.cancelled() else "pending"
        if self.done() and not self.cancelled():
            error = self.exception()
            state = "returned" if error is None else f"raised {type(error).__name__}"
        return f"<JobFuture {self.id or f'{self.index} of sweep {self.sweep}'} {state}>"

    def cancel(self) -> bool:
        """Cancel the job unless it has started. `dunscaith.cancel` stops one that has."""
        cancel_unstarted([self])
        return self.cancelled()

    def join(self) -> None:
        """Wait until the future is done and its callbacks have run."""
        wait([self])
        with self._changing:
            pass

    def note_start(self) -> None:
        with self._changing:
            if not (self.running() or self.done()):
                self.set_running_or_notify_cancel()

    def note_end(self, value: Any, error: BaseException | None) -> None:
        with self._changing:
            if self.done():
                return
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(error)

    def note_cancel(self) -> None:
        """Mark the future as cancelled, if that is what this process has asked for."""
        with self._changing:
            if self._is_unwanted and not self.done() and super().cancel():
                self.set_running_or_notify_cancel()  # which wakes `wait` and `as_completed`


def cancel_unstarted(futures: Sequence[JobFuture[Any]], whole_sweeps: bool = False) -> None:
    """Cancel the futures of one root whose jobs have not started.

    With `whole_sweeps`, they include every unfinished member of their sweeps.
    """
    if not (waiting := [each for each in futures if not (each.running() or each.done())]):
        return
    for future in waiting:
        future._is_unwanted = True
    canceller = Canceller(waiting[0].root)
    try:
        for sweep in {each.sweep for each in waiting if each.sweep and whole_sweeps}:
            canceller.drop_waiting_members(sweep)
        for future in waiting:
            if canceller.cancel(future.id, future.sweep, future.index or 0):
                future.note_cancel()
    finally:
        for future in waiting:
            future._is_unwanted = False
    canceller.tell_scheduler()
