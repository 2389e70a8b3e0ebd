"""Runs a sweep's members on one node of a pack, and starts the next as soon as there is room."""

import math
from contextlib import suppress

from dunscaith.adapter import Allocation, Phase, Run
from dunscaith.engine.advance import advance
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.host import Host
from dunscaith.engine.observing.other_writers import ending_writer, time_packed_writer_saves
from dunscaith.engine.queue_view import QueueView, packs_of
from dunscaith.engine.reconcile import Result, apply, reconcile
from dunscaith.engine.request import first_request
from dunscaith.errors import DunscaithError, SchedulerError, readable
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.ready import (
    NEW_PACK,
    as_it_runs,
    is_in_time,
    is_ready,
    kind_of,
    runs_in,
)
from dunscaith.policy.faults import believed
from dunscaith.policy.packing import in_minutes
from dunscaith.records.events import Claimed, PackStarted
from dunscaith.records.faults import read_faults
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.sweep import Sweep
from dunscaith.supervisor.batch_script import say
from dunscaith.supervisor.claim import reason_to_wait
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.pack.member import MemberAttempt, step_name

# Seconds for which one look at the queue serves every member that starts.
QUEUE_LIFETIME = 5
# Seconds for which a pack waits for a member's back-off. A longer one is spent in the queue.
LONGEST_IDLE_WAIT = 45
# Seconds between looks at a member whose last attempt may be alive, and at the state of this node.
UNKNOWN_WAIT = NODE_LIFETIME = 60


class Worker:
    """The members on this node. Only the main thread calls these methods."""

    def __init__(
        self, host: Host, sweep: Sweep, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        self._host, self.sweep, self._allocation, self._machine = host, sweep, allocation, machine
        self.key = (token, allocation.handle)
        self.pack, self.holders = sweep.record.state.pack(token), SlotHolders(sweep)
        self.attempts: list[MemberAttempt] = []
        # Set by a thread that has news for the main thread.
        self.woken = machine.event()
        # Why this node takes no more members, once it does not.
        self.stopped: str | None = None
        # The ready members, with their attempts, that only another pack can run.
        self.refused: set[tuple[str, int]] = set()
        # Whether a member runs anywhere in the pack or is about to, and how many have ended here.
        self.has_work, self.ended = True, 0
        self.run = Run(allocation.handle, token, Phase.RUNNING, "", allocation.restarts)
        self._queue: list[Run] = []
        # When the scheduler was last asked for the queue, and whether this node is being drained.
        self._asked_at = self._node_asked_at = -math.inf
        self._srun: list[str] = []
        self._has_launched = self._has_looked = False
        # By member and version of its record, the monotonic time before which it cannot start.
        self._due_at: dict[tuple[str, int], float] = {}
        # The member whose claim may have been written, and whose thread has not started.
        self._claiming: Record | None = None
        self._machines: list[BatchMachine] = []

    @property
    def started(self) -> PackStarted:
        return self.sweep.record.state.started_packs[self.key]

    @property
    def is_full(self) -> bool:
        return len(self.attempts) >= self.pack.per_node

    @property
    def is_terminated(self) -> bool:
        return self._machine.terminated_at is not None

    def collect(self) -> None:
        """Free the places of the attempts that are over, and stop if one shows this node as bad."""
        for attempt in [each for each in self.attempts if each.is_over]:
            self.attempts.remove(attempt)
            self._machines.append(attempt.machine)
            self.ended += 1
            self._has_launched |= attempt.has_launched
            if attempt.end is None:
                self.stop(f"the end of {attempt.record.job.name} could not be recorded")
            elif attempt.is_put_back:
                self.stop(attempt.end.ending.detail)
            elif self._allocation.node in attempt.end.ending.bad_nodes:
                self.stop(f"{self._allocation.node} is at fault: {attempt.end.ending.detail}")
            elif attempt.end.ending.cause:
                self._asked_at = -math.inf  # the scheduler may be taking the pack back

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason

    def start_members(self) -> None:
        """Give out the sweep's free slots, and start the members for which there is room."""
        self._start_claimed()
        self.holders.read()
        while self.holders.advance_slots():
            self.holders.read()
        state = self.sweep.record.state
        if closed := state.closed_packs.get(self.key):
            self.stop(closed.reason)
        ready = [*filter(self._is_ready, self.holders.live)]
        alike = [each for each in ready if kind_of(each) == self.pack.kind]
        now = self._host.monotonic()
        waits = {
            each.id: self._due_at.get((each.id, each.state.version), now) - now for each in alike
        }
        is_due = any(each <= 0 for each in waits.values()) and not (self.stopped or self.is_full)
        self.run = run = self._own_run(is_needed=is_due)
        ours = self._startable(alike, run) if not self.stopped else []
        self.refused = {(each.id, each.state.attempt.number) for each in ready if each not in ours}
        self.has_work = bool(self.attempts) or any(runs_in(each, run) for each in self.holders.live)
        for member in ours:
            if self.is_full or self.is_terminated or self._host.root.pause_file():
                break
            if waits[member.id] > 0:
                self.has_work |= waits[member.id] < LONGEST_IDLE_WAIT
            elif all(each.record.id != member.id for each in self.attempts):
                try:
                    self.has_work |= self._start(member, run)
                except OutrunError:  # as by another node's claim, so the record is read again
                    self.has_work = True
                    self.woken.set()
                    return

    def _is_ready(self, member: Record) -> bool:
        if member.is_waiting:  # a resubmitted member, which now has its slot
            with suppress(OutrunError):
                self._pass(member)
        return is_ready(member) and not self.sweep.record.state.finished

    def has_had_room(self) -> bool:
        """Tell whether a step has ever started here. Any thread may call this."""
        return self._has_launched or any(each.has_launched for each in [*self.attempts])

    def _own_run(self, is_needed: bool) -> Run:
        """Return the pack as the queue has lately shown it, and stop if it is being ended."""
        host, (token, handle) = self._host, self.key
        if is_needed and host.monotonic() - self._asked_at > QUEUE_LIFETIME:
            self._queue = host.scheduler(self.sweep.record).queue(handle.cluster)
            self._asked_at = host.monotonic()
            self._stop_if_listed()
            self._stop_if_drained()
        run = QueueView(self._queue).run(handle, token)
        is_running = run and (run.phase, run.restarts) == (Phase.RUNNING, self._allocation.restarts)
        if is_needed and not is_running:
            raise SchedulerError("the scheduler does not show the pack as running")
        if run and 0 < len(run.nodes) < self.pack.nodes:
            # Slurm 22.05 then loses count of what the steps have, and may never start another.
            self.stop("it has lost a node")
        if run and run.signs:
            self.stop(run.signs[0].detail)
        return run if run and run.restarts == self._allocation.restarts else self.run

    def _stop_if_listed(self) -> None:
        """Stop if another job has found this node faulty, since the pack could have excluded it."""
        record, node = self.sweep.record, self._allocation.node
        submitted_at = record.state.submissions[self.key[0]].intent.at
        for fault in believed(read_faults(self._host.root, record.job.cluster)):
            if fault.node == node and fault.at > submitted_at:
                self.stop(f"job {fault.job} has found {node} faulty")

    def _stop_if_drained(self) -> None:
        """Stop once this node is being drained, so that its administrator is not held up."""
        now, node = self._host.monotonic(), self._allocation.node
        if now - self._node_asked_at > NODE_LIFETIME:
            self._node_asked_at = now
            with suppress(SchedulerError):
                if self._host.scheduler(self.sweep.record).is_draining(node):
                    self.stop(f"{node} is being drained")

    def _startable(self, alike: list[Record], run: Run) -> list[Record]:
        # However slowly a pack has started, its first node takes the first members that it sees.
        is_first = self._allocation.node == self.started.node and not self._has_looked
        now, self._has_looked = self._host.root.now(), True
        is_new = is_first or (not self.ended and now - self.started.at < NEW_PACK)
        in_time = [each for each in alike if is_new or is_in_time(each, run, self.started, now)]
        if alike and not in_time:
            self.stop("too little of its time is left")
        return in_time

    def _start(self, member: Record, run: Run) -> bool:
        """Claim a member and start its thread. Return False if it is not worth waiting for."""
        context = self._pass(member)
        if not is_ready(member) or kind_of(member) != self.pack.kind:
            return False
        if waiting := reason_to_wait(context):
            seconds = UNKNOWN_WAIT if waiting.seconds is None else waiting.seconds
            self._due_at[member.id, member.state.version] = self._host.monotonic() + seconds
            return seconds < LONGEST_IDLE_WAIT
        runs = self._queue if len(member.state.since_opening) == 1 else []
        if ending_writer(context, runs) or time_packed_writer_saves(context, runs):
            return True
        self._read_share(member)
        self._host.scheduler(member)  # which then stays within reach if the root does not
        self._claiming = member
        member.commit(self._claim(member, run))
        self._start_claimed()
        return True

    def _start_claimed(self) -> None:
        """Start the member that was last claimed, even if that write reported an error."""
        if (member := self._claiming) is None:
            return
        state = (record := self._host.root.record(member.id)).refresh()
        if state.version < member.state.version:
            raise DunscaithError(f"the claim of {member.job.name} cannot be read back yet")
        claim, here = state.attempt.claim, (record.author, self._allocation.node)
        if claim and (claim.by, claim.supervisor_node) == here and runs_in(record, self.run):
            self._supervise(record, claim, self.run)
        self._claiming = None

    def _pass(self, member: Record) -> Context:
        """Advance a member before its claim. Only an earlier attempt needs a look at the queue."""
        caller = Caller(on_compute=True, notify_timeout=0)
        ends = (each.end for each in member.state.attempts if each.claim)
        if not all(end and end.tasks_dead for end in ends):
            [result] = reconcile(self._host, [member], caller)
        else:
            view = QueueView(packs_of(member, self._queue))
            result = Result(member, context=Context(self._host, member, view, caller))
            apply(result, advance)
        if result.error or result.outrun or result.context is None:
            raise result.error or OutrunError
        return result.context

    def _read_share(self, member: Record) -> None:
        if not self._srun:
            request = first_request(as_it_runs(member), self._host.root.paths)
            scheduler = self._host.scheduler(self.sweep.record)
            self._srun = scheduler.member_srun(request, self.pack, self._allocation)

    def _claim(self, member: Record, run: Run) -> Claimed:
        limit = in_minutes(member.job.time_limit)
        own = self._host.root.now() + limit if limit else None
        return Claimed(
            attempt=member.state.attempt.number,
            token=run.token,
            handle=run.handle,
            restarts=run.restarts,
            supervisor_node=self._allocation.node,
            nodes=(self._allocation.node,),
            deadline=min(filter(None, (own, run.end)), default=None),
            pack_deadline=run.end,
            shares_memory=self.pack.splits_memory,
            format=member.known_format,
        )

    def _supervise(self, record: Record, claim: Claimed, run: Run) -> None:
        machine = self._machines.pop() if self._machines else self._machine.for_thread()
        srun = self._host.adapter(record.job.adapter).named(
            self._srun, step_name(record, claim.attempt)
        )
        attempt = MemberAttempt(self._host, record, claim, run, srun, machine, self.has_had_room)
        self.attempts.append(attempt)

        def supervise() -> None:
            try:
                attempt.run()
            except Exception as error:
                say(f"{record.job.name}: {readable(error)}")
            attempt.is_concluded = attempt.is_over = True
            self.woken.set()

        self._machine.background(supervise)
