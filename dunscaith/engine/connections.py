"""The ways to one cluster's scheduler. Each job keeps its own, and any of them can go stale."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from dunscaith.adapter import Scheduler
from dunscaith.engine.host import Host
from dunscaith.errors import readable
from dunscaith.records.record import Record

# Once two ways have failed and this many seconds have gone, the scheduler itself is taken to be out
# of reach. Most ways that are stale fail at once, and a controller that is down takes its time.
PATIENCE = 8

T = TypeVar("T")


class Ways:
    def __init__(self, host: Host, records: Sequence[Record]) -> None:
        self._host = host
        self._records = sorted(records, key=lambda record: record.id, reverse=True)
        self._working: list[Scheduler] = []

    def ask(self, question: Callable[[Scheduler], T]) -> T:
        """Raises the first error unless some way gives an answer."""
        errors: list[Exception] = []
        tried: list[Scheduler] = []
        start = self._host.monotonic()
        for scheduler in (each for each in self._each(errors) if each not in tried):
            try:
                answer = question(scheduler)
            except Exception as error:
                errors.append(error)
                tried.append(scheduler)
                if len(tried) > 1 and self._host.monotonic() - start > PATIENCE:
                    break
            else:
                self._working = [scheduler]
                return answer
        raise readable(errors[0])

    def _each(self, errors: list[Exception]) -> Iterator[Scheduler]:
        """The one that last worked, and then each job's, from the newest."""
        yield from self._working
        for record in self._records:
            try:
                yield self._host.scheduler(record)
            except Exception as error:
                errors.append(error)
