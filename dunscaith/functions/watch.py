"""Brings the futures of one job or one sweep up to date with its record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dunscaith.errors import JobFailedError, RecordError, readable
from dunscaith.functions.cancelling import coming_turns, has_started, next_turn
from dunscaith.functions.future import JobFuture
from dunscaith.functions.outcome import read_value
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import Cause, State


class Watch:
    """The unfinished futures of a job or a sweep, by their index. It asks no scheduler."""

    def __init__(self, root: Root, record: Record) -> None:
        self.id, self._record, directory = record.id, record, root.paths.directory
        self._sweep = Sweep(root, record) if record.job.sweep else None
        self._records: dict[int, Record] = {}
        self.futures: dict[int, JobFuture[Any]]
        if terms := record.job.sweep:
            self.futures = {at: JobFuture(directory, None, self.id, at) for at in range(terms.size)}
        else:
            self.futures, self._records = {0: JobFuture(directory, self.id)}, {0: record}

    @property
    def records(self) -> list[Record]:
        """The unfinished jobs that the futures wait for."""
        records = {each.id: each for each in (self._record, *self._records.values())}
        return [each for each in records.values() if not each.state.finished]

    def poll(self, thorough: bool = False) -> None:
        """Read what is new. `thorough` also looks for a record that is damaged or gone."""
        with self._failing(*self.futures.values()):
            if thorough:
                _check(self._record)
            if self._sweep:
                self._find_members(self._sweep)
        for index, record in list(self._records.items()):
            with self._failing(future := self.futures[index]):
                if thorough or record.has_news():
                    record.refresh()
                _update(future, record)
        self.futures = {at: each for at, each in self.futures.items() if not each.done()}
        self._records = {at: each for at, each in self._records.items() if at in self.futures}

    def _find_members(self, sweep: Sweep) -> None:
        """Find the record of each member whose turn has come, and fail those that get no turn."""
        slots, state = sweep.refresh(), sweep.record.state
        begun = sweep.terms.size if state.finished or state.turns else slots.next
        unknown = [at for at in self.futures if at < begun and at not in self._records]
        coming = coming_turns(sweep, slots) if unknown else set()
        for index in unknown:
            with self._failing(future := self.futures[index]):
                record = sweep.member(index)
                if next_turn(index, record) in coming:
                    continue
                if record:
                    future.id, self._records[index] = record.id, record
                else:
                    sweep.confirm_unopened([index])
                    future.note_cancel()
                    future.note_end(None, _dropped(sweep, index))

    @contextmanager
    def _failing(self, *futures: JobFuture[Any]) -> Iterator[None]:
        """Give an error to these futures, so that none waits for ever, unless it is an outage."""
        try:
            yield
        except OSError:
            pass
        except Exception as error:
            for future in futures:
                future.note_end(None, readable(error))


def _update(future: JobFuture[Any], record: Record) -> None:
    if has_started(record):
        future.note_start()
    elif record.state.state is State.CANCELLED:
        future.note_cancel()
    if record.state.finished and not future.done():
        future.note_end(*read_value(record))


def _check(record: Record) -> None:
    if record.paths.job.name not in record.listing(record.paths.directory):
        raise RecordError(f"the record of job {record.id} has been removed")


def _dropped(sweep: Sweep, index: int) -> JobFailedError:
    error = JobFailedError(
        f"member {index} of sweep {sweep.id} gave no value: it was cancelled before its turn; see "
        f"`dunscaith status {sweep.id}`"
    )
    error.job_id, error.cause = sweep.id, str(Cause.CANCELLED)
    return error
