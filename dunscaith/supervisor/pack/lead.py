"""The process that a pack's batch script becomes, which starts its other nodes and ends it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dunscaith.adapter import PACK_STEP, Allocation
from dunscaith.engine.backoff import tries
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.engine.request import runtime_argv
from dunscaith.errors import DunscaithError
from dunscaith.groups.sweep.counterparts import has_due_turn
from dunscaith.policy.evidence import Ending
from dunscaith.records.events import PackClosed, PackStarted
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.step import DECISION_TIME
from dunscaith.supervisor.attempts import IDLE_TIMEOUT
from dunscaith.supervisor.batch_script import PartCommand, load_batch, save_batch, say
from dunscaith.supervisor.machine import BatchMachine, Child, kill_srun
from dunscaith.supervisor.node_steps.starter import NodeStep
from dunscaith.supervisor.pack.loop import DRAINED, Loop
from dunscaith.supervisor.supervise import hand_over_from

# Seconds for which an empty pack stays, while the sweep has members that have no slot yet.
EMPTY_TIMEOUT = 3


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
    if allocation.nodes[1:]:
        loop.start_others(commands[0].srun)
    loop.run()
    loop.close_after_failure()
    hand_over_from(host, record, allocation.handle)
    loop.linger()
    loop.end_others()
    return True


class _Lead(Loop):
    """Also closes the pack, and waits for its other nodes."""

    def __init__(
        self, host: Host, record: Record, allocation: Allocation, token: str, machine: BatchMachine
    ) -> None:
        super().__init__(host, record, allocation, token, machine)
        self._token, self._empty_since = token, math.inf
        self._orphans: list[Record] = []
        self._others: dict[str, Child] = {}
        self._output = dict[str, bytes]()

    def start_others(self, srun: Sequence[str]) -> None:
        """Start a step on each other node, so that the end of its srun names the node."""
        job, own = self._record.job, self._allocation.node
        argv = runtime_argv(job.python, self._host.root.paths, "pack-node", self._token)
        environ = load_batch(self._record, self._token).environ
        for node in (each for each in self._allocation.nodes if each != own):
            self._others[node] = NodeStep(PACK_STEP, [node], srun, environ, argv).start(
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
        if silent := self._silent_nodes():  # which would stay idle, and could not outlive this one
            worker.stop(f"its process on {min(silent)} has gone")
        self._empty_since = (
            math.inf if worker.has_work or self._orphans else min(self._empty_since, now)
        )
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

    def _silent_nodes(self) -> frozenset[str]:
        exited = (node for node, (srun, _) in self._others.items() if srun.poll() is not None)
        return frozenset(exited)

    def _end_orphans(self) -> None:
        """Make a pass over the members of this pack that have no supervisor any more.

        Those ran before a requeue, or on a node whose process has gone. The pack stays until their
        ends are recorded, since its own end could pass for theirs.
        """
        worker, silent = self._worker, self._silent_nodes()
        claims = ((each, each.state.attempt.claim) for each in worker.holders.live)
        self._orphans = [
            member
            for member, claim in claims
            if claim and (claim.token, claim.handle) == worker.key
            if claim.restarts < self._allocation.restarts or claim.supervisor_node in silent
        ]
        caller = Caller(on_compute=True, silent_nodes=silent)
        for result in reconcile(self._host, self._orphans, caller) if self._orphans else ():
            if result.error:
                raise result.error

    def _is_over(self) -> bool:
        machine, output = self._machine, self._output
        is_awaited = self._orphans and not (machine.terminated_at or self._failure)
        if is_awaited or not super()._is_over():
            return False
        left = self._record.job.kill_wait - DECISION_TIME
        if machine.terminated_at and machine.monotonic() - machine.terminated_at > left:
            return True
        working = self._others.keys() - self._silent_nodes()
        return all(DRAINED.encode() in output.get(node, b"") for node in working)
