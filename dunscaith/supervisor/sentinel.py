"""Acts for a job from any node of its allocation, once the first node has fallen silent.

A scheduler keeps an allocation with spares whichever nodes it loses, and starts no follow-up job
while it lasts. So every node has a sentinel. They take turns at making passes, which recover the
job or free its nodes. A sentinel also starts a successor if the heirs are lost too.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from dunscaith.adapter import Allocation
from dunscaith.engine.backoff import backoff
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import SUCCESSOR
from dunscaith.errors import DunscaithError
from dunscaith.groups.related import reconcile_related
from dunscaith.records.record import Record
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.supervise import sleep_unless_ended

# All in seconds.
FIRST_INTERVAL = 2.0
# A delay for each node before this node, so that the first live sentinel usually takes the turn.
STAGGER = 0.2
CALLER = Caller(on_compute=True)


@dataclass
class Sentinel:
    """One node's sentinel. `start_successor` takes the attempt whose supervisor is lost."""

    host: Host
    record: Record
    allocation: Allocation
    token: str
    start_successor: Callable[[int], None]
    # The attempts for which this sentinel has started a successor.
    _started_for: set[int] = field(default_factory=set)
    _is_unsettled: bool = False

    def run(self, machine: BatchMachine, hears_first_node: Callable[[], bool]) -> None:
        """Make passes until the scheduler ends the job, or the first node is heard again."""
        nodes, node = self.allocation.nodes, self.allocation.node
        stagger = STAGGER * (nodes.index(node) if node in nodes else 0)
        interval = next(intervals := backoff(FIRST_INTERVAL, factor=1.3))
        sleep_unless_ended(self.host, machine, stagger)
        while not (machine.terminated_at or hears_first_node()):
            with suppress(DunscaithError, OSError):  # the next turn tries again
                if self._has_turn(interval):
                    self._make_pass()
            if self._awaits_successor():
                intervals = backoff(FIRST_INTERVAL, factor=1.3)
            interval = next(intervals)
            sleep_unless_ended(self.host, machine, interval + stagger)
        if machine.terminated_at and self._is_unsettled:
            follow_up(self.host, self.record, CALLER)  # its own pass may have ended the job

    def _has_turn(self, interval: float) -> bool:
        """Tell whether this sentinel is to make a pass now.

        It is if no sentinel has made a pass for `interval` seconds, or if a successor has died on
        this node, which no other node can see.
        """
        state = self.record.refresh()
        claim = next((each.claim for each in reversed(state.attempts) if each.claim), None)
        if claim and claim.by.role == SUCCESSOR and self.host.has_died(claim.by):
            return True
        last = self.record.disk.modified(self.record.paths.sentinel_pass(self.token))
        return last is None or (self.host.root.now() - last).total_seconds() >= interval

    def _make_pass(self) -> None:
        self._is_unsettled = True
        result = reconcile_related(self.host, self.record, CALLER)
        self._is_unsettled = result.needs_retry
        if result.error:
            return  # this node may be cut off, so it must not use up the other sentinels' turn
        number = self.record.state.attempt.number
        if self._awaits_successor() and number not in self._started_for:
            self._started_for.add(number)
            self.start_successor(number)
        self.record.disk.write_cache(self.record.paths.sentinel_pass(self.token), b"")

    def _awaits_successor(self) -> bool:
        """Tell whether a pass has found this allocation's attempt without its supervisor."""
        state = self.record.state
        if state.is_closed or not (state.attempt.claim and state.attempt.missing_since):
            return False
        is_here = (state.attempt.handle, state.attempt.restarts) == (
            self.allocation.handle,
            self.allocation.restarts,
        )
        return is_here and self.record.job.policy.takes_over
