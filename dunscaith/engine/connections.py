"""Reach one cluster's scheduler through the stored connection of any of its jobs.

Each job keeps the variables with which it was submitted. They go stale when, for example, the site
moves Slurm's commands, and one such job must not cut the others off.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from dunscaith.adapter import Scheduler
from dunscaith.engine.host import Host
from dunscaith.errors import readable
from dunscaith.records.record import Record

# Once two connections have failed and this many seconds have gone, the scheduler itself is taken to
# be out of reach. A stale connection usually fails at once, and a controller that is down slowly.
TIMEOUT = 8

T = TypeVar("T")


class Connections:
    def __init__(self, host: Host, records: Sequence[Record]) -> None:
        self._host = host
        self._records = sorted(records, key=lambda record: record.id, reverse=True)
        self._working: list[Scheduler] = []

    def ask(self, question: Callable[[Scheduler], T]) -> T:
        """Return the first answer that any connection gives, or raise the first error."""
        errors: list[Exception] = []
        tried: list[Scheduler] = []
        start = self._host.monotonic()
        for scheduler in (each for each in self._each(errors) if each not in tried):
            try:
                answer = question(scheduler)
            except Exception as error:
                errors.append(error)
                tried.append(scheduler)
                if len(tried) > 1 and self._host.monotonic() - start > TIMEOUT:
                    break
            else:
                self._working = [scheduler]
                return answer
        raise readable(errors[0])

    def _each(self, errors: list[Exception]) -> Iterator[Scheduler]:
        """Yield the scheduler that last answered, and then each job's, the newest job first."""
        yield from self._working
        for record in self._records:
            try:
                yield self._host.scheduler(record)
            except Exception as error:
                errors.append(error)
