"""The main loops of a pack's processes: the batch script's, and that of each other node."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dunscaith.adapter import PACK_STEP, Allocation
from dunscaith.engine.backoff import backoff, tries
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.engine.request import runtime_argv
from dunscaith.errors import DunscaithError, readable
from dunscaith.groups.related import reconcile_all_related
from dunscaith.groups.sweep.counterparts import has_due_turn
from dunscaith.groups.sweep.ready import runs_in
from dunscaith.policy.evidence import Ending
from dunscaith.records.events import PackClosed, PackStarted
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.step import DECISION_TIME
from dunscaith.supervisor.attempts import IDLE_TIMEOUT
from dunscaith.supervisor.batch_script import PartCommand, load_batch, save_batch, say
from dunscaith.supervisor.machine import BatchMachine, Child, kill_srun
from dunscaith.supervisor.node_steps.starter import NodeStep
from dunscaith.supervisor.pack.worker import Worker
from dunscaith.supervisor.supervise import hand_over_from, sleep_unless_ended

# Each look reads every member that has a slot, so a sweep with more than this is read less often.
SLOTS_PER_LOOK = 64
# The rest are in seconds.
# Between looks at the record, while a node has room and no member for it.
FIRST_POLL_INTERVAL, LONGEST_POLL_INTERVAL = 0.2, 2
# For which a pack with no member stays, while the sweep has members that have no slot yet.
EMPTY_TIMEOUT = 3
# Between passes over the sweep: for a pack of several nodes, and where other jobs wait for members.
WATCH_INTERVAL, DEPENDENTS_INTERVAL = 60, 10
# What another node prints when it takes no more members and has none.
DRAINED = "this node's members have ended"


def lead(
    host: Host,
    record: Record,
    allocation: Allocation,
    token: str,
    commands: Sequence[PartCommand],
    machine: BatchMachine,
) -> bool:
    """Run the members of the sweep in `record` until the pack is closed and they have ended."""
    started = PackStarted(
        token=token, handle=allocation.handle, restarts=allocation.restarts, node=allocation.node
    )
    for _ in tries(host, IDLE_TIMEOUT):
        with suppress(OSError):
            record.refresh()
            if allocation.nodes[1:]:
                save_batch(record, token, commands)
            record.insist(started)
            break
    else:
        raise DunscaithError("the record root cannot be written")
    loop = _Lead(host, record, allocation, token, machine)
    loop.start_others(commands[0].srun)
    loop.run()
    loop.close_after_failure()
    hand_over_from(host, record, allocation.handle)
    loop.linger()
    loop.end_others()
    return True


def work(
    host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
) -> None:
    """Run members on another node of the pack, and then watch over it in case the first is lost."""
    record.refresh()
    loop = _Loop(host, record, allocation, token, machine)
    loop.run()
    loop.make_pass()
    loop.linger()
    say(DRAINED)
    while not machine.terminated_at:
        sleep_unless_ended(host, machine, WATCH_INTERVAL)
        loop.make_pass()


class _Loop:
    """Starts members on this node until it stops taking them and its own have ended."""

    def __init__(
        self, host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        self._host, self._record, self._allocation, self._machine = (
            host,
            record,
            allocation,
            machine,
        )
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
            if worker.is_full and not self._has_silent_node():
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

    def _has_silent_node(self) -> bool:
        return False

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


class _Lead(_Loop):
    """Also closes the pack, and waits for its other nodes."""

    def __init__(
        self, host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        super().__init__(host, record, allocation, token, machine)
        self._token, self._empty_since = token, math.inf
        self._earlier: list[Record] = []
        self._others: dict[str, Child] = {}
        self._output = dict[str, bytes]()

    def start_others(self, srun: Sequence[str]) -> None:
        """Start a step on each other node, so that the end of its srun names the node."""
        job, own = self._record.job, self._allocation.node
        argv = runtime_argv(job.python, self._host.root.paths, "pack-node", self._token)
        for node in (each for each in self._allocation.nodes if each != own):
            step = NodeStep(
                PACK_STEP, [node], srun, load_batch(self._record, self._token).environ, argv
            )
            self._others[node] = step.start(
                self._host.adapter(job.adapter), self._machine.spawn, partial(self._on_output, node)
            )

    def close_after_failure(self) -> None:
        with suppress(DunscaithError, OSError):
            if self._failure:
                self._close_if_stopped()

    def end_others(self) -> None:
        for process, _ in self._others.values():
            kill_srun(process, keep_step=False)

    def _on_output(self, node: str, block: bytes) -> None:
        self._output[node] = (self._output.get(node, b"") + block)[-4096:]
        if DRAINED.encode() not in block:
            say(f"on {node}: {block.decode(errors='replace').strip()}")
        self._worker.woken.set()

    def _work(self) -> None:
        worker, now = self._worker, self._host.monotonic()
        worker.start_members()
        self._end_orphans()
        if self._settle_earlier_run():
            return
        self._empty_since = math.inf if worker.has_work else min(self._empty_since, now)
        has_more = has_due_turn(worker.sweep, worker.holders.slots)
        if now - self._empty_since >= (EMPTY_TIMEOUT if has_more else 0):
            worker.stop("no member is left for it")
        self._close_if_stopped()

    def _close_if_stopped(self) -> None:
        """Close the pack. If it has given up with nothing run, that is its members' cause."""
        worker, (token, handle) = self._worker, self._worker.key
        if worker.stopped and worker.key not in worker.sweep.record.state.closed_packs:
            closed = PackClosed(token=token, handle=handle, reason=worker.stopped)
            if self._failure and not worker.has_had_room():
                ending = Ending(cause=Cause.LAUNCH_FAILED, detail=f"in its pack: {self._failure}")
                closed = closed.model_copy(update={"ending": ending})
            worker.sweep.record.insist(closed)
            self._refused = set()  # the next pass may submit a pack for them

    def _settle_earlier_run(self) -> bool:
        """Make a pass over the members that ran before a requeue. Return False if none did."""
        worker = self._worker
        runs = ((each, each.state.attempt) for each in worker.holders.live)
        here = ((member, run) for member, run in runs if (run.token, run.handle) == worker.key)
        self._earlier = [member for member, run in here if run.restarts < self._allocation.restarts]
        if self._earlier:
            reconcile(self._host, self._earlier, Caller(on_compute=True))
        return bool(self._earlier)

    def _has_silent_node(self) -> bool:
        return any(srun.poll() is not None for srun, _ in self._others.values())

    def _end_orphans(self) -> None:
        """Make a pass over each member on a node whose process has gone."""
        gone = frozenset(
            node for node, (srun, _) in self._others.items() if srun.poll() is not None
        )
        for member in self._worker.holders.live if gone else ():
            claim = member.state.attempt.claim
            if claim and claim.supervisor_node in gone and runs_in(member, self._worker.run):
                reconcile(self._host, [member], Caller(on_compute=True, silent_nodes=gone))

    def _is_over(self) -> bool:
        if not super()._is_over():
            return False
        machine, kill_wait = self._machine, self._record.job.kill_wait
        if (
            machine.terminated_at
            and machine.monotonic() - machine.terminated_at > kill_wait - DECISION_TIME
        ):
            return True
        return not (self._earlier and not machine.terminated_at) and all(
            process.poll() is not None or DRAINED.encode() in self._output.get(node, b"")
            for node, (process, _) in self._others.items()
        )
