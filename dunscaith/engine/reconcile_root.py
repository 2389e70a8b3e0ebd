"""Make a pass over every active job of a record root, as `dunscaith reconcile` and cron do."""

from contextlib import suppress
from datetime import timedelta

from dunscaith.engine.context import IN_FLIGHT_TIMEOUT
from dunscaith.engine.host import Host
from dunscaith.engine.queue_view import is_pending_or_running
from dunscaith.engine.reconcile import Result, catching_errors, reconcile
from dunscaith.errors import OtherClusterError
from dunscaith.records.events import Voided
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import Root

# A job whose sbatch gave no clear answer can turn up in the queue this much later.
LATEST_ARRIVAL = timedelta(hours=1)


def reconcile_root(host: Host) -> list[Result]:
    """Advance each job that has a marker under active/, and cancel finished jobs' leftovers."""
    if not (markers := host.root.markers()):
        return _clean_queue(host)
    results = reconcile(host, [*map(host.root.record, markers)], strays=True)
    for result in results:
        with catching_errors(result):
            if not result.error:
                _remove_stale_markers(host, result.record, markers.get(result.record.id, []))
    return results


def newest(root: Root) -> list[Record]:
    """Return a list with the newest job that can be read, or an empty one."""
    readable = (read_jobs(root, [job_id])[0] for job_id in root.job_ids())
    return next(filter(None, readable), [])


def _clean_queue(host: Host) -> list[Result]:
    """Cancel what finished jobs have left in the queue, through the newest job's connection.

    Once the queue is clear, note that, so that an idle root costs the scheduler nothing.
    """
    root, paths = host.root, host.root.paths
    stamp = f"{root.disk.modified(paths.active)}\n".encode()
    if root.disk.read(paths.clear) == stamp:
        return []
    last_unclear = root.disk.modified(paths.unclear)
    may_arrive = last_unclear is not None and root.now() - last_unclear < LATEST_ARRIVAL
    results = reconcile(host, newest(root), strays=True)
    if results and not may_arrive and all(map(_has_left_nothing, results)):
        with suppress(OSError):
            root.disk.write_cache(paths.clear, stamp)
    return results


def _has_left_nothing(result: Result) -> bool:
    if isinstance(result.error, OtherClusterError):
        return True
    context = result.context
    return not (
        result.needs_retry or context is None or any(map(is_pending_or_running, context.view.runs))
    )


def _remove_stale_markers(host: Host, record: Record, numbers: list[int]) -> None:
    """Remove the markers under active/ whose writer died before it recorded the opening event.

    A marker bears its event's number. A `Voided` event takes that number first, so that a writer
    that was only slow cannot open a job that has no marker.
    """
    root = host.root
    if record.state.version + 1 in numbers and record.state.is_closed:
        made = root.disk.modified(root.paths.marker(record.id, record.state.version + 1))
        if made and root.now() - made > IN_FLIGHT_TIMEOUT:
            root.disk.make_directory(record.paths.events)
            record.commit(Voided())
    for number in numbers:
        if number <= record.state.version and not record.opens(number):
            if not record.state.attempts:
                root.disk.remove_tree(record.paths.private)
            root.disk.remove(root.paths.marker(record.id, number))
