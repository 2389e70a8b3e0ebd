"""A step's questions to the scheduler and the record, which must not stall its heartbeat."""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

from dunscaith.engine.host import Host
from dunscaith.engine.observe import expiry
from dunscaith.errors import DunscaithError
from dunscaith.policy.evidence import Sign
from dunscaith.records.events import Claimed, Ended

LONGEST_GLANCE = 5


class Watch:
    """The answers appear as attributes, and `ring` is called when one has."""

    def __init__(self, host: Host, job_id: str, claim: Claimed, ring: Callable[[], None]) -> None:
        self._host, self._claim, self._ring = host, claim, ring
        self._record = host.root.record(job_id)
        self._closed = Event()
        self.deadline = claim.deadline.timestamp() if claim.deadline else None
        self.asked_at = 0.0
        self.signs: tuple[Sign, ...] = ()
        # Someone else has recorded the attempt's end.
        self.end: Ended | None = None
        Thread(target=self._watch_record, daemon=True).start()

    def ask_scheduler(self) -> None:
        self.asked_at = time.time()
        Thread(target=self._ask_scheduler, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _ask_scheduler(self) -> None:
        claim = self._claim
        with suppress(DunscaithError, OSError):
            for run in self._host.scheduler(self._record).queue(claim.handle.cluster):
                if (run.handle, run.token) != (claim.handle, claim.token):
                    continue
                self.signs += run.signs if run.restarts == claim.restarts else run.earlier_signs
                if run.restarts == claim.restarts:
                    self.deadline = run.end.timestamp() if run.end else None
        self._ring()

    def _watch_record(self) -> None:
        interval = None
        while self.end is None and not self._closed.wait(interval or 0.5):
            with suppress(DunscaithError, OSError):
                timeout = self._record.job.resilience.node_timeout.total_seconds()
                interval = min(timeout / 4, LONGEST_GLANCE)
                state = self._record.refresh()
                if expired := expiry(self._record.job, state, self._host.root.now()):
                    self._record.append(expired)
                self.end = self._record.state.attempts[self._claim.attempt - 1].end
        self._ring()
