"""A pass over unfinished jobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

from dunscaith.adapter import Rebuff
from dunscaith.engine.advance import advance, tidy
from dunscaith.engine.context import IN_FLIGHT, Caller, Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.delivery.notify import deliver
from dunscaith.engine.delivery.upload import upload
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import QueueView, ask_scheduler, is_alive
from dunscaith.engine.retry import BRIEFLY, tries
from dunscaith.errors import (
    DunscaithError,
    OtherClusterError,
    RecordError,
    SchedulerError,
    readable,
)
from dunscaith.records.events import Event, Voided
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.root import Root

# A job whose events others keep writing first is being looked after.
MOST_ROUNDS = 4
LONGEST_INTERVAL = 30
# For a job whose submission got no clear answer to turn up in the queue.
LATEST_ARRIVAL = timedelta(hours=1)


@dataclass
class Result:
    """What a pass did for one job."""

    record: Record
    # The version of the record when the pass began.
    since: int = 0
    context: Context | None = None
    cancelled: list[str] = field(default_factory=list)
    error: DunscaithError | None = None
    outrun: bool = False

    @property
    def unsettled(self) -> bool:
        return bool(self.error or self.outrun or (self.context and self.context.unsettled))

    @property
    def is_worth_repeating(self) -> bool:
        """Whether the pass met a trouble that may be over in a moment."""
        if self.outrun or type(self.error) in (SchedulerError, DunscaithError):
            return True
        if (context := self.context) is None or context.host.bars.get(self.record.id):
            return False
        sent = [each for each in context.state.submissions.values() if each.intent.follow_up]
        rebuff = sent[-1].rebuff if sent and sent[-1].token in context.submitted else None
        return rebuff is not None and rebuff.rebuff is not Rebuff.REFUSED

    @property
    def events(self) -> list[Event]:
        """Those that this pass wrote."""
        return [each for each in self.record.events[self.since :] if each.by == self.record.author]


def reconcile(
    host: Host, records: Sequence[Record], caller: Caller = Caller(), strays: bool = False
) -> list[Result]:
    """With `strays`, also cancels what the root's finished jobs have left in the queue."""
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
            take(result, advance)
        waiting = [result for result in opened if result.outrun]
        if not waiting:
            break
    # Deliveries come last, so that none can hold up another job's recovery.
    owing = [r for r in results if r.context and owes_delivery(r.context.job, r.context.state)]
    for step in (deliver, upload, _tidy_if_done) if caller.notify_timeout else ():
        for result in owing:
            take(result, step)
    return results


def reconcile_root(host: Host) -> list[Result]:
    if not (markers := host.root.markers()):
        return _sweep(host)
    results = reconcile(host, [*map(host.root.record, markers)], strays=True)
    for result in results:
        with reporting(result):
            if not result.error:
                _void_stale_markers(host, result.record, markers.get(result.record.id, []))
    return results


def first_pass(host: Host, record: Record, caller: Caller) -> Result:
    """For a job that has just been opened, and so has nothing in the queue to look for."""
    context = Context(host, record, QueueView(), caller, fresh=False)
    take(result := Result(record, record.state.version, context), advance)
    return result


def settle(host: Host, make_pass: Callable[[], Result], patience: timedelta) -> Result:
    """Make passes over one job, ever less often, until nothing is owed or patience runs out."""
    waited, interval = 0.0, 1.0
    while True:
        result = make_pass()
        # A caller that has ended its own job to make room has only moments left.
        if not result.unsettled or waited >= patience.total_seconds() or host.gave_way_to:
            return result
        host.sleep(interval)
        waited, interval = waited + interval, min(interval * 1.5, LONGEST_INTERVAL)


def persist(
    host: Host,
    make_passes: Callable[[Caller], list[Result]],
    caller: Caller,
    patience: timedelta = BRIEFLY,
) -> list[Result]:
    """Repeat passes that met a passing trouble, for a caller after whom nobody may come."""
    results: list[Result] = []
    for number in tries(host, patience):
        again = replace(caller, leaving=True) if number else caller
        results = with_troubled(host, results, make_passes(again), again)
        if not any(each.is_worth_repeating for each in results):
            break
        if any(each.context and each.context.is_watched for each in results[:1]):
            break
    return results


def with_troubled(
    host: Host, earlier: list[Result], results: list[Result], caller: Caller
) -> list[Result]:
    """Add a pass over each job that met a passing trouble earlier, and was not reached this time.

    A dependent is such a job once it is queued, though its follow-up job may not be.
    """
    reached = {each.record.id for each in results}
    troubled = {each.record.id: each.record for each in earlier if each.is_worth_repeating}
    left = [record for job_id, record in troubled.items() if job_id not in reached]
    return results + reconcile(host, left, replace(caller, leaving=True)) if left else results


@contextmanager
def reporting(result: Result) -> Iterator[None]:
    """One job's trouble never stops the others."""
    try:
        yield
    except OutrunError:
        result.outrun = True
    except Exception as error:
        result.error = readable(error)
        if type(error) is RecordError:  # so that a list reads the record, and finds the damage too
            result.record.disk.discard(result.record.paths.summary)


def _read(result: Result, first: bool) -> bool:
    result.outrun = False
    with reporting(result):
        state = result.record.refresh()
        result.since = state.version if first else result.since
        return bool(state.attempts and result.record.job)
    return False


def take(result: Result, step: Callable[[Context], None]) -> None:
    if context := result.context:
        with reporting(result):
            step(context)
        result.cancelled = sorted({*result.cancelled, *(handle.id for handle in context.cancelled)})


def _tidy_if_done(context: Context) -> None:
    if context.state.finished and not (
        owes_delivery(context.job, context.state) or context.view.error
    ):
        context.unsettled = False
        tidy(context)


def _sweep(host: Host) -> list[Result]:
    """With nothing active the queue is cleaned until it is clear, by the newest job's way to it."""
    root, paths = host.root, host.root.paths
    stamp = f"{root.disk.modified(paths.active)}\n".encode()
    if root.disk.read(paths.clear) == stamp:
        return []
    doubted = root.disk.modified(paths.unclear)
    may_arrive = doubted is not None and root.now() - doubted < LATEST_ARRIVAL
    results = reconcile(host, newest(root), strays=True)
    if results and not may_arrive and all(map(_has_left_nothing, results)):
        with suppress(OSError):
            root.disk.jot(paths.clear, stamp)
    return results


def _has_left_nothing(result: Result) -> bool:
    if isinstance(result.error, OtherClusterError):
        return True
    context = result.context
    return not (result.unsettled or context is None or any(map(is_alive, context.view.runs)))


def newest(root: Root) -> list[Record]:
    """The newest job that can be read, if there is one."""
    sound = (read_jobs(root, [job_id])[0] for job_id in root.job_ids())
    return next(filter(None, sound), [])


def _strays(host: Host, results: list[Result], views: dict[str, QueueView]) -> list[Result]:
    """Finished jobs of this root that still have something in the queue."""
    known = {result.record.id for result in results}
    others = [
        Result(host.root.record(job_id))
        for job_id, view in views.items()
        if job_id not in known and any(map(is_alive, view.runs))
    ]
    return [each for each in others if _read(each, first=True) and each.record.state.finished]


def _void_stale_markers(host: Host, record: Record, numbers: list[int]) -> None:
    """A marker is made before its event. If that never came, take its number so it never can."""
    root = host.root
    if record.state.version + 1 in numbers and record.state.is_closed:
        made = root.disk.modified(root.paths.marker(record.id, record.state.version + 1))
        if made and root.now() - made > IN_FLIGHT:
            root.disk.make_directory(record.paths.events)
            record.commit(Voided())
    for number in numbers:
        if number <= record.state.version and not record.opens(number):
            if not record.state.attempts:
                root.disk.remove_tree(record.paths.private)
            root.disk.remove(root.paths.marker(record.id, number))
