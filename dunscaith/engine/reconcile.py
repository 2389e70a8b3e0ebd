"""Make one pass over some jobs, with one look at the queue for them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dunscaith.engine.advance import advance, tidy
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.notify import deliver
from dunscaith.engine.delivery.upload import upload
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView, ask_scheduler, is_pending_or_running
from dunscaith.errors import DunscaithError, RecordError, SchedulerError, readable
from dunscaith.records.events import Event
from dunscaith.records.record import OutrunError, Record

# A pass that is outrun this many times gives up, since another process is looking after the job.
MOST_ROUNDS = 4


@dataclass
class Result:
    """What a pass did for one job."""

    record: Record
    # The version of the record when the pass began.
    since: int = 0
    # None if the record could not be read.
    context: Context | None = None
    # The ids of the scheduler's jobs that the pass cancelled.
    cancelled: list[str] = field(default_factory=list)
    error: DunscaithError | None = None
    # Another process recorded an event first, so the pass stopped early.
    outrun: bool = False

    @property
    def needs_retry(self) -> bool:
        """Whether the pass left something undone, for whatever reason."""
        return bool(self.error or self.outrun or (self.context and self.context.needs_retry))

    @property
    def failed_transiently(self) -> bool:
        """Whether the pass, or its submission of a follow-up job, might succeed in a moment."""
        if self.outrun or type(self.error) in (SchedulerError, DunscaithError):
            return True
        if (context := self.context) is None or context.known_limit:
            return False
        sent = [each for each in context.state.submissions.values() if each.intent.follow_up]
        last = sent[-1] if sent and sent[-1].token in context.submitted else None
        return last is not None and last.rebuff is not None and not last.is_refused

    @property
    def events(self) -> list[Event]:
        """The events that this pass wrote."""
        return [each for each in self.record.events[self.since :] if each.by == self.record.author]


def reconcile(
    host: Host, records: Sequence[Record], caller: Caller = Caller(), strays: bool = False
) -> list[Result]:
    """Advance each job, and then make its deliveries. An error is returned in the job's result.

    With `strays`, also cancel what the root's finished jobs have left in the queue.
    """
    results = [Result(record) for record in records]
    waiting = results
    for round_number in range(MOST_ROUNDS):
        opened = [result for result in waiting if _read(result, first=round_number == 0)]
        views = ask_scheduler(host, [result.record for result in opened])
        if strays and round_number == 0:
            others = _strays(host, results, views)
            opened, results = opened + others, results + others
        for result in opened:
            result.context = Context(host, result.record, views[result.record.id], caller)
            apply(result, advance)
        waiting = [result for result in opened if result.outrun]
        if not waiting:
            break
    # Deliveries come last, so that none can hold up another job's recovery.
    owing = [r for r in results if r.context and owes_delivery(r.context.job, r.context.state)]
    for step in (deliver, upload, _tidy_if_done) if caller.notify_timeout else ():
        for result in owing:
            apply(result, step)
    return results


def first_pass(host: Host, record: Record, caller: Caller) -> Result:
    """Advance a job that has just been created, without reading a queue that cannot have it."""
    context = Context(host, record, QueueView(), caller, view_is_current=False)
    apply(result := Result(record, record.state.version, context), advance)
    return result


def apply(result: Result, function: Callable[[Context], None]) -> None:
    """Call a function with a pass's context, and add its outcome to the pass's result."""
    if context := result.context:
        with catching_errors(result):
            function(context)
        result.cancelled = sorted({*result.cancelled, *(handle.id for handle in context.cancelled)})


@contextmanager
def catching_errors(result: Result) -> Iterator[None]:
    """Store an exception in a job's result, so that it stops no other job's pass."""
    try:
        yield
    except OutrunError:
        result.outrun = True
    except Exception as error:
        result.error = readable(error)
        if type(error) is RecordError:  # so that `list` reads the record, and finds the damage too
            result.record.disk.discard(result.record.paths.summary)


def _read(result: Result, first: bool) -> bool:
    """Refresh the result's record. Return whether it holds a job that can be advanced."""
    result.outrun = False
    with catching_errors(result):
        state = result.record.refresh()
        result.since = state.version if first else result.since
        return bool(state.attempts and result.record.job)
    return False


def _tidy_if_done(context: Context) -> None:
    if context.state.finished and not (
        owes_delivery(context.job, context.state) or context.view.error
    ):
        context.retry_reasons.clear()
        tidy(context)


def _strays(host: Host, results: list[Result], views: dict[str, QueueView]) -> list[Result]:
    """Return a new result for each finished job of this root that has something in the queue."""
    known = {result.record.id for result in results}
    others = [
        Result(host.root.record(job_id))
        for job_id, view in views.items()
        if job_id not in known and any(map(is_pending_or_running, view.runs))
    ]
    return [each for each in others if _read(each, first=True) and each.record.state.finished]
