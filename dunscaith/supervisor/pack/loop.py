"""The main loop on each node of a pack, and the process of any node but the first."""

from contextlib import suppress

from dunscaith.adapter import Allocation
from dunscaith.engine.backoff import backoff
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, readable
from dunscaith.groups.related import reconcile_all_related
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep
from dunscaith.supervisor.attempts import IDLE_TIMEOUT
from dunscaith.supervisor.batch_script import say
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.pack.worker import Worker
from dunscaith.supervisor.supervise import sleep_unless_ended

# Each look reads every member that has a slot, so a sweep with more than this is read less often.
SLOTS_PER_LOOK = 64
# The rest are in seconds.
# Between looks at the record, while a node has room and no member for it.
FIRST_POLL_INTERVAL, LONGEST_POLL_INTERVAL = 0.2, 2
# Between passes over the sweep: for a pack of several nodes, and where other jobs wait for members.
WATCH_INTERVAL, DEPENDENTS_INTERVAL = 60, 10
# What another node prints when it takes no more members and has none.
DRAINED = "this node's members have ended"


def work(
    host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
) -> None:
    """Run members on another node of the pack, and then watch over it in case the first is lost."""
    record.refresh()
    loop = Loop(host, record, allocation, token, machine)
    loop.run()
    loop.make_pass()
    loop.linger()
    say(DRAINED)
    while not machine.terminated_at:
        sleep_unless_ended(host, machine, WATCH_INTERVAL)
        loop.make_pass()


class Loop:
    """Starts members on this node until it stops taking them and its own have ended."""

    def __init__(
        self, host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        self._host, self._record = host, record
        self._allocation, self._machine = allocation, machine
        (own := host.root.record(record.id)).refresh()
        self._worker = Worker(host, Sweep(host.root, own), allocation, token, machine)
        self._passed_at = self._worked_at = host.monotonic()
        # What the worker had refused and how many attempts it had ended, at the last pass.
        self._refused, self._ended = set[tuple[str, int]](), 0
        # The last error, and the one for which it has given up.
        self._last_error = self._failure = ""

    def run(self) -> None:
        worker, intervals, ended = self._worker, backoff(FIRST_POLL_INTERVAL), -1
        while True:
            worker.woken.clear()
            worker.collect()
            if worker.is_terminated:
                worker.stop("the scheduler is ending it")
            if worker.ended != ended:
                ended, intervals = worker.ended, backoff(FIRST_POLL_INTERVAL, LONGEST_POLL_INTERVAL)
            if worker.is_full and not self._silent_nodes():
                self._worked_at = self._host.monotonic()
            elif not worker.is_terminated:
                self._try_to_work()
            if self._is_over():
                return
            if self._is_pass_due():
                self.make_pass()
            slots = len(worker.holders.slots.taken) if worker.has_work else 0
            interval = next(intervals) * max(slots / SLOTS_PER_LOOK, 1)
            worker.woken.wait(FIRST_POLL_INTERVAL if worker.is_terminated else interval)

    def linger(self) -> None:
        """Wait for the members that are still saving."""
        while not all(each.is_over for each in self._worker.attempts):
            self._host.sleep(FIRST_POLL_INTERVAL)

    def make_pass(self) -> None:
        """Make a pass over the sweep, which submits the packs that it lacks."""
        self._passed_at = self._host.monotonic()
        self._refused, self._ended = self._worker.refused, self._worker.ended
        with suppress(DunscaithError, OSError):
            reconcile_all_related(self._host, self._record, Caller(on_compute=True))

    def _try_to_work(self) -> None:
        now = self._host.monotonic()
        try:
            self._work()
        except (DunscaithError, OSError) as error:
            if (message := str(readable(error))) != self._last_error:
                say(f"waiting: {message}")
            self._last_error = message
            if now - self._worked_at > IDLE_TIMEOUT.total_seconds():
                self._worker.stop(message)
                self._failure = message
        else:
            self._worked_at, self._last_error = now, ""

    def _work(self) -> None:
        self._worker.start_members()

    def _silent_nodes(self) -> frozenset[str]:
        """Return the other nodes whose process is known to have gone."""
        return frozenset()

    def _is_over(self) -> bool:
        worker = self._worker
        if worker.is_terminated:
            return all(each.is_concluded for each in worker.attempts)
        return bool(worker.stopped) and not worker.attempts

    def _is_pass_due(self) -> bool:
        worker, age = self._worker, self._host.monotonic() - self._passed_at
        if worker.is_terminated:
            return False
        if worker.refused - self._refused or (self._allocation.nodes[1:] and age > WATCH_INTERVAL):
            return True
        if worker.ended == self._ended or age < DEPENDENTS_INTERVAL:
            return False
        with suppress(OSError):
            if self._host.root.dependents(self._record.id):
                return True
        return age > WATCH_INTERVAL
