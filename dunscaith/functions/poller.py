"""Keeps a root's futures up to date from one thread, which reconciles their jobs as `wait` does."""

import atexit
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith import api
from dunscaith.control.wait import LONGEST_POLL_INTERVAL, POLL_INTERVAL
from dunscaith.engine.backoff import backoff
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, readable
from dunscaith.functions.future import JobFuture
from dunscaith.functions.watch import Watch
from dunscaith.groups.related import reconcile_all_related

log = logging.getLogger("dunscaith")

# Seconds for which the program's exit waits for a callback, or for a pass and its sbatch.
EXIT_TIMEOUT = 20
# The most records that are read in a second, to spare the file server.
READS_PER_SECOND = 500

_pollers: dict[Path, "_Poller"] = {}
_lock = threading.Lock()


def future(job: api.JobReference, *, root: api.Place | None = None) -> JobFuture[Any]:
    """Return the future of a function's job or of a member, whichever program submitted it."""
    host, record = api.locate(job, root, "wait")
    if record.job.sweep:
        raise BadInputError(f"{record.id} is a sweep; `futures` returns a future for each member")
    return futures(record.id, root=host.root.paths.directory)[0]


def futures(job: api.JobReference, *, root: api.Place | None = None) -> list[JobFuture[Any]]:
    """Return a future for each member of a sweep that `map` has submitted, in order."""
    host, record = api.locate(job, root, "wait")
    host.root.open_to_act()
    member = record.job.member
    archive = (host.root.paths.job(member.sweep) if member else record.paths).function
    if archive.name not in record.listing(archive.parent):
        raise BadInputError(f"job {record.id} runs no function; `wait` waits for any job")
    watch = Watch(host.root, record)
    found = list(watch.futures.values())
    watch.poll()
    with _lock:
        if watch.futures:
            directory = host.root.paths.directory
            _pollers[directory] = _pollers.get(directory) or _Poller(host)
            _pollers[directory].add(watch)
    return found


class _Poller:
    """A thread that ends with the last future of its root. It does not keep the program alive."""

    def __init__(self, host: Host) -> None:
        self._host, self._last_warning, self._added_at = host, "", time.monotonic()
        self.watches: list[Watch] = []
        self.busy = threading.Lock()
        threading.Thread(target=self._run, name="dunscaith", daemon=True).start()

    def add(self, watch: Watch) -> None:
        self.watches.append(watch)
        self._added_at = time.monotonic()

    def _run(self) -> None:
        intervals = backoff(1)
        next_pass = time.monotonic() + next(intervals)
        while watches := self._unfinished():
            with self.busy:
                if is_due := time.monotonic() >= next_pass:
                    self._make_pass(watches)
                    next_pass = time.monotonic() + next(intervals)
                for watch in watches:
                    with suppress(SystemExit, KeyboardInterrupt):  # from a callback
                        watch.poll(thorough=is_due)
            waited = time.monotonic() - self._added_at
            interval = min(POLL_INTERVAL + waited / 200, LONGEST_POLL_INTERVAL)
            time.sleep(max(interval, sum(len(each.records) for each in watches) / READS_PER_SECOND))

    def _unfinished(self) -> list[Watch]:
        with _lock:
            self.watches = [each for each in self.watches if each.futures]
            if not self.watches:
                del _pollers[self._host.root.paths.directory]
            return list(self.watches)

    def _make_pass(self, watches: list[Watch]) -> None:
        if not (records := [record for watch in watches for record in watch.records]):
            return
        try:
            results = reconcile_all_related(self._host, records[0], Caller(), records[1:])
            warning = next((str(each.error) for each in results if each.error), "")
        except Exception as error:
            warning = str(readable(error))
        if warning and warning != self._last_warning:
            log.warning(warning)
            self._last_warning = warning


@atexit.register
def _leave() -> None:
    """Stop each poller between two polls, and name the jobs that outlive the program."""
    for poller in list(_pollers.values()):
        poller.busy.acquire(timeout=EXIT_TIMEOUT)
        ids = [w.id for w in poller.watches if not all(f.done() for f in w.futures.values())]
        if ids := list(dict.fromkeys(ids)):
            more = f" and {len(ids) - 5} more" if ids[5:] else ""
            log.warning(f"dunscaith: still queued or running: {', '.join(ids[:5])}{more}")


def _forget() -> None:
    """Start afresh in a forked child, which has none of the threads."""
    global _lock
    _lock = threading.Lock()
    _pollers.clear()


os.register_at_fork(after_in_child=_forget)
