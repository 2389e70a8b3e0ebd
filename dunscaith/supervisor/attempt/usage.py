"""Keeps an attempt's usage up to date in the record, and tells people of its idle GPUs."""

from contextlib import suppress
from threading import Lock

from dunscaith.engine.context import Caller, Context
from dunscaith.engine.delivery.notify import deliver, owed
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView
from dunscaith.engine.request import count_gpus
from dunscaith.errors import DunscaithError
from dunscaith.policy.usage import Asked, Sample, Usage, combine
from dunscaith.records.events import Claimed, Idled
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.usage import write_usage
from dunscaith.spec.words import IDLE
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from dunscaith.supervisor.machine import BatchMachine


class UsageLog:
    """`poll` runs in the poller's thread, and the main thread reads `latest`."""

    def __init__(
        self, host: Host, record: Record, claim: Claimed, machine: BatchMachine, beats: Heartbeat
    ) -> None:
        self._host, self._claim, self._machine, self._heartbeat = host, claim, machine, beats
        self._record, job = host.root.record(record.id), record.job
        memory = record.state.attempt.memory or job.memory
        self._asked = Asked(
            gpus=count_gpus(job),
            memory_bytes=memory << 20 if memory and not job.roles else None,
            time_limit=job.time_limit,
            idle_after=job.resilience.idle_after,
        )
        self._started_at, self._lock = machine.monotonic(), Lock()
        self._written: list[tuple[str, Sample]] = []
        self._is_closed = self._is_telling = False
        self.latest: Usage | None = None

    def poll(self) -> None:
        with self._lock:
            if not self._is_closed and self._samples() != self._written:
                self._write(is_final=False)
        if self.latest and self.latest.idle_gpus and not self._is_telling:
            self._is_telling = True
            self._machine.background(self._tell)

    def close(self) -> None:
        """Write the last figures. A poll that hangs on the record root is not waited for."""
        self._is_closed = True
        if self._lock.acquire(timeout=0.5):
            with suppress(OSError):
                self._write(is_final=self._heartbeat.all_reported)
            self._lock.release()

    def _samples(self) -> list[tuple[str, Sample]]:
        shims = [*self._heartbeat.shims.values()]
        return [(each.node, sample) for each in shims if (sample := each.usage)]

    def _write(self, is_final: bool) -> None:
        samples, seconds = self._samples(), self._machine.monotonic() - self._started_at
        if usage := combine(samples, self._asked, seconds):
            self.latest = usage = usage.model_copy(update={"is_final": is_final})
            write_usage(self._record.disk, self._record.paths.attempt(self._claim.attempt), usage)
        self._written = samples

    def _tell(self) -> None:
        """Notify of the idle GPUs, once in an attempt. The next poll retries what has failed."""
        record, usage, number = self._record, self.latest, self._claim.attempt
        with suppress(DunscaithError, OSError, OutrunError):
            attempt, notify = record.refresh().attempt, record.next_job.resilience.notify
            if usage and notify and IDLE in notify.on and attempt.number == number:
                if not (attempt.end or attempt.has_idled):
                    counts = {"idle_gpus": usage.idle_gpus, "gpus": round(usage.gpus)}
                    record.commit(
                        Idled(attempt=number, seconds=round(usage.idle_seconds), **counts)
                    )
                if any(each.idled for each in owed(record.job, record.state)):
                    deliver(Context(self._host, record, QueueView(), Caller(on_compute=True)))
        self._is_telling = False
