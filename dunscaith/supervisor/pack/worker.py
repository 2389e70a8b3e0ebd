"""Runs a sweep's members on one node of a pack, and starts the next as soon as there is room."""

from collections.abc import Iterator
from contextlib import suppress

from dunscaith.adapter import Allocation, Phase, Run
from dunscaith.engine.advance import advance
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.host import Host
from dunscaith.engine.observing.other_writers import ending_writer, time_packed_writer_saves
from dunscaith.engine.queue_view import QueueView, packs_of
from dunscaith.engine.reconcile import Result, apply, reconcile
from dunscaith.engine.request import first_request
from dunscaith.errors import SchedulerError, readable
from dunscaith.groups.sweep.holders import SlotHolders
from dunscaith.groups.sweep.ready import as_it_runs, is_in_time, is_ready, runs_in
from dunscaith.policy.packing import in_minutes
from dunscaith.records.events import Claimed, PackStarted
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


class Worker:
    """The members on this node. Only the main thread calls these methods."""

    def __init__(
        self, host: Host, sweep: Sweep, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        self._host, self.sweep, self._allocation, self._machine = host, sweep, allocation, machine
        self.key = (token, allocation.handle)
        pack = sweep.record.state.submissions[token].intent.pack
        assert pack is not None
        self.pack, self.holders = pack, SlotHolders(sweep)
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
        self._asked_at: float | None = None
        self._srun: list[str] = []
        self._begun: set[tuple[str, int]] = set()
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
            if attempt.end is None:
                self.stop(f"the end of {attempt.record.job.name} could not be recorded")
            elif self._allocation.node in attempt.end.ending.bad_nodes:
                self.stop(f"{self._allocation.node} is at fault: {attempt.end.ending.detail}")
            elif attempt.end.ending.cause:
                self._asked_at = None  # the scheduler may be taking the pack back

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason

    def start_members(self) -> None:
        """Give out the sweep's free slots, and start the members for which there is room."""
        self.holders.read()
        while self.holders.advance_slots():
            self.holders.read()
        state = self.sweep.record.state
        if closed := state.closed_packs.get(self.key):
            self.stop(closed.reason)
        ready = [*filter(self._is_ready, self.holders.live)]
        self.run = run = self._own_run(is_needed=bool(ready) and not (self.stopped or self.is_full))
        ours = [*self._startable(ready, run)] if not self.stopped else []
        self.refused = {(each.id, each.state.attempt.number) for each in ready if each not in ours}
        self.has_work = any(runs_in(each, run) for each in self.holders.live)
        for member in (*self._claimed_unawares(run), *ours):
            if self.is_full or self.is_terminated or self._host.root.pause_file():
                break
            if all(each.record.id != member.id for each in self.attempts):
                with suppress(OutrunError):
                    self.has_work |= self._start(member, run)

    def _is_ready(self, member: Record) -> bool:
        if member.is_waiting:  # a resubmitted member, which now has its slot
            with suppress(OutrunError):
                self._pass(member)
        return is_ready(member) and not self.sweep.record.state.finished

    def _own_run(self, is_needed: bool) -> Run:
        """Return the pack as the queue has lately shown it, and stop if it is being ended."""
        host, (token, handle) = self._host, self.key
        is_stale = self._asked_at is None or host.monotonic() - self._asked_at > QUEUE_LIFETIME
        if is_needed and is_stale:
            self._queue = host.scheduler(self.sweep.record).queue(handle.cluster)
            self._asked_at = host.monotonic()
        run = QueueView(self._queue).run(handle, token)
        if is_needed and not (
            run and (run.phase, run.restarts) == (Phase.RUNNING, self._allocation.restarts)
        ):
            raise SchedulerError("the scheduler does not show the pack as running")
        if run and run.signs:
            self.stop(run.signs[0].detail)
        return run if run and run.restarts == self._allocation.restarts else self.run

    def _startable(self, ready: list[Record], run: Run) -> Iterator[Record]:
        alike = [each for each in ready if as_it_runs(each).pack_kind == self.pack.kind]
        now, is_first = self._host.root.now(), self._allocation.node == self.started.node
        in_time = [each for each in alike if is_in_time(each, run, self.started, now)]
        # However slowly it has started, a pack runs something.
        in_time = alike if is_first and not self._begun else in_time
        if alike and not in_time:
            self.stop("too little of its time is left")
        yield from in_time

    def _claimed_unawares(self, run: Run) -> Iterator[Record]:
        """Yield the members whose claim was written although the write reported an error."""
        for member in (each for each in self.holders.live if runs_in(each, run)):
            claim = member.state.attempt.claim
            is_mine = claim and (claim.by, claim.supervisor_node) == (
                member.author,
                self._allocation.node,
            )
            if claim and is_mine and (member.id, claim.attempt) not in self._begun:
                yield member

    def _start(self, member: Record, run: Run) -> bool:
        """Claim a member and start its thread. Return False if it is not worth waiting for."""
        if not member.state.attempt.claim:
            context = self._pass(member)
            if not is_ready(member) or as_it_runs(member).pack_kind != self.pack.kind:
                return False
            if waiting := reason_to_wait(context):
                return waiting.seconds is not None and waiting.seconds < LONGEST_IDLE_WAIT
            runs = self._queue if len(member.state.since_opening) == 1 else []
            if ending_writer(context, runs) or time_packed_writer_saves(context, runs):
                return True
            self._read_share(member)
            member.commit(self._claim(member, run))
        (record := self._host.root.record(member.id)).refresh()
        self._host.scheduler(record)  # which then stays within reach if the root does not
        claim = member.state.attempt.claim
        assert claim is not None
        self._begun.add((member.id, claim.attempt))
        if record.state.attempt.claim == claim and not record.state.finished:
            self._supervise(record, claim, run)
        return True

    def _pass(self, member: Record) -> Context:
        """Advance a member before its claim. Only an earlier attempt needs a look at the queue."""
        caller = Caller(on_compute=True, notify_timeout=0)
        if any(
            each.claim and not (each.end and each.end.tasks_dead) for each in member.state.attempts
        ):
            [result] = reconcile(self._host, [member], caller)
        else:
            view = QueueView(packs_of(member, self._queue))
            apply(
                result := Result(member, context=Context(self._host, member, view, caller)), advance
            )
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
            format=member.known_format,
        )

    def _supervise(self, record: Record, claim: Claimed, run: Run) -> None:
        machine = self._machines.pop() if self._machines else self._machine.for_thread()
        srun = self._host.adapter(record.job.adapter).named(
            self._srun, step_name(record, claim.attempt)
        )
        attempt = MemberAttempt(self._host, record, claim, run, srun, machine)
        self.attempts.append(attempt)

        def supervise() -> None:
            try:
                attempt.run()
            except Exception as error:
                say(f"{record.job.name}: {readable(error)}")
            attempt.is_concluded = attempt.is_over = True
            self.woken.set()

        self._machine.background(supervise)
