"""Runs prepareJob, prepareNode and cleanUpNode over the life of one allocation.

No job step can start once the job is being ended. So the step for cleanUpNode starts before the
tasks, and waits on each node until it is released or signalled.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dunscaith.adapter import Allocation, Phase
from dunscaith.engine.host import Host
from dunscaith.engine.observing.bad_nodes import bad_in_allocation
from dunscaith.engine.observing.takeover import SUCCESSOR
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.frozen import frozen
from dunscaith.node.protocol import CLEAN_UP, PREPARE_JOB, PREPARE_NODE
from dunscaith.policy.evidence import Sign
from dunscaith.records.events import Claimed, Prepared
from dunscaith.records.record import Record
from dunscaith.records.snapshot import trim_copy
from dunscaith.spec.words import Cause
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.starter import RunningShims, shim_step
from dunscaith.supervisor.task_config import ConfiguredPart

# All in seconds.
POLL_INTERVAL = 0.1
# A pass cancels a job that stays for longer than two minutes after its end.
CLEAN_UP_TIMEOUT = 100
# For srun to exit once its step has been released.
SRUN_EXIT_TIMEOUT = 2
# The back-off after a transient refusal of a step, or a failed write to the root.
RETRY_DELAYS = (1, 2, 4, 8, 15, 30, 30, 30)


@dataclass
class NotPreparedError(Exception):
    """The attempt cannot start, because its preparation failed or was interrupted on a node."""

    node: str
    message: str
    signs: tuple[Sign, ...] = ()


@frozen
class PendingAttempt:
    """The attempt whose tasks start once the nodes are prepared."""

    claim: Claimed
    parts: Sequence[ConfiguredPart]
    # Waits for some seconds, and returns False if the attempt is being ended.
    pause: Callable[[float], bool]


class Preparation:
    """The steps that prepare and clean up the nodes. A restart does not prepare a node again."""

    def __init__(
        self, host: Host, record: Record, allocation: Allocation, machine: BatchMachine
    ) -> None:
        self._record, self._allocation, self._machine = record, allocation, machine
        self._host = host
        self._adapter, launch = host.adapter(record.job.adapter), record.job.launch
        self._lines = {
            PREPARE_JOB: launch.prepare_job,
            PREPARE_NODE: launch.prepare_node,
            # A waiting cleanUpNode step also keeps other jobs from deleting the prepared files,
            # so a job with only prepareNode gets an empty one.
            CLEAN_UP: launch.clean_up_node or (("",) if launch.prepare_node else ()),
        }
        self._steps: list[RunningShims] = []
        self._configs: list[Path] = []

    def run(self, attempt: PendingAttempt) -> None:
        """Run prepareJob if it has not succeeded yet, and prepareNode on each unprepared node.

        Also start the waiting step for cleanUpNode. Raise NotPreparedError if any of this fails.
        """
        if self._record.author.role == SUCCESSOR:
            return  # every node is prepared, and the first supervisor's steps outlive it
        try:
            self._prepare(attempt)
        finally:  # the configs hold the job's variables
            for path in self._configs:
                self._record.disk.discard(path)

    def clean_up(self) -> list[str]:
        """Let cleanUpNode run, end all the steps, and return a message for each failure."""
        steps, self._steps = self._steps, []
        cleaning = [step for step in steps if step.name == CLEAN_UP]
        gone = bad_in_allocation(self._record.state) if cleaning else set()
        self._release(cleaning, CLEAN_UP_TIMEOUT, lambda step: step.nodes_with("waiting") - gone)
        self._release(steps, SRUN_EXIT_TIMEOUT, lambda step: step.nodes)
        for step in steps:
            step.kill(keep_step=bool(self._record.job.roles))
        self._trim_snapshot()
        return [f"on {node}: {text}" for step in cleaning for node, text in step.problems.items()]

    def _trim_snapshot(self) -> None:
        """Free the unchanged files in a sweep member's snapshot, if this process ended the member.

        Keep them if the member has a cleanUpNode, which may have been left for another job to run,
        and would still need its scripts.
        """
        state = self._record.state
        end = state.attempt.end if state.finished else None
        is_mine = end is not None and end.tasks_dead and end.by == self._record.author
        if is_mine and not self._record.job.launch.clean_up_node:
            with suppress(OSError):
                trim_copy(self._record)

    def _prepare(self, attempt: PendingAttempt) -> None:
        claim, state, self._configs = attempt.claim, self._record.state, []
        if self._lines[PREPARE_JOB] and not state.prepared:
            # On the supervisor's node, where it can be ended even if that node is cut off.
            if not self._nodes_with(PREPARE_JOB, "done"):
                self._run(PREPARE_JOB, {claim.supervisor_node}, attempt)
            self._record_prepared(attempt)
        nodes = {*claim.nodes, *self._allocation.nodes} - bad_in_allocation(state)
        nodes -= self._check_for_lost_nodes(claim)
        # A signal that was sent by hand makes a node clean up while its allocation goes on.
        if self._nodes_with(CLEAN_UP, "done", "failed"):
            self.clean_up()
        self._run(CLEAN_UP, nodes - self._nodes_with(CLEAN_UP, "waiting"), attempt)
        self._run(PREPARE_NODE, nodes - self._nodes_with(PREPARE_NODE, "done"), attempt)
        self._check_for_lost_nodes(claim)

    def _check_for_lost_nodes(self, claim: Claimed) -> set[str]:
        """Return the spares that the scheduler has taken out of the allocation.

        Raise NotPreparedError if it has taken out a node of the attempt itself.
        """
        record = self._record
        # The scheduler ends a job without spares when it loses a node.
        if not (self._steps and record.job.resilience.spare_nodes):
            return set()
        run = ask_scheduler(self._host, [record])[record.id].run(claim.handle, claim.token)
        if run is None or (run.restarts, run.phase) != (claim.restarts, Phase.RUNNING):
            return set()
        lost = {*claim.nodes, *self._allocation.nodes} - {*run.nodes}
        if node := min(lost.intersection(claim.nodes), default=None):
            detail = f"{node} was lost during the preparation"
            sign = Sign(cause=Cause.NODE_LOST, detail=detail, node=node)
            raise NotPreparedError(node, detail, (sign,))
        return lost

    def _release(
        self,
        steps: list[RunningShims],
        timeout: float,
        awaited: Callable[[RunningShims], Collection[str]],
    ) -> None:
        """Close the steps' stdin, and wait up to `timeout` seconds for the steps to exit.

        `awaited` returns the nodes that a step is waited for. A step with none is not waited for.
        """
        for step in steps:
            step.release()
        until = self._machine.monotonic() + timeout
        while any(awaited(step) and not step.is_over for step in steps):
            if self._machine.monotonic() > until:
                return
            self._machine.sleep(POLL_INTERVAL)

    def _nodes_with(self, name: str, *statuses: str) -> set[str]:
        return {
            node for step in self._steps if step.name == name for node in step.nodes_with(*statuses)
        }

    def _run(self, name: str, nodes: set[str], attempt: PendingAttempt) -> None:
        """Run the lines of `name` until each node has succeeded or, for cleanUpNode, is waiting."""
        if not (nodes and self._lines[name]):
            return
        for delay in (*RETRY_DELAYS, 0):
            steps = self._start(name, nodes, attempt)
            while not all(map(self._has_answered, steps)):
                if not attempt.pause(POLL_INTERVAL):
                    raise NotPreparedError(min(nodes), f"{name} was cut short")
            refused = all(not s.statuses and self._adapter.is_transient(s.output) for s in steps)
            if not (refused and delay and attempt.pause(delay)):
                self._raise_if_failed(steps)
                return

    def _start(self, name: str, nodes: set[str], attempt: PendingAttempt) -> list[RunningShims]:
        """Start the lines of `name` on some nodes, with a step for each part that has any."""
        record, claim, adapter, steps = self._record, attempt.claim, self._adapter, []
        stage = {"name": name, "lines": self._lines[name]}
        for index, (srun, config) in enumerate(attempt.parts):
            own = claim.nodes[record.job.span(index)] if record.job.roles else nodes
            if chosen := sorted(nodes.intersection(own)):
                self._configs.append(path := record.paths.stage_config(claim.attempt, index, name))
                part = ConfiguredPart(srun, config | {"stage": stage})
                step = shim_step(record, name, chosen, part, path)
                steps.append(RunningShims(step, adapter, self._machine, record, claim.attempt))
                self._steps.append(steps[-1])
        return steps

    def _has_answered(self, step: RunningShims) -> bool:
        lost = any(s.cause is Cause.NODE_LOST for s in self._adapter.read_step_log(step.output)[0])
        return lost or step.is_over or step.statuses.keys() >= set(step.nodes)

    def _raise_if_failed(self, steps: list[RunningShims]) -> None:
        for step in steps:
            if failed := set(step.nodes) - step.nodes_with("done", "waiting"):
                signs, output = self._adapter.read_step_log(step.output)
                node = min(failed.intersection(step.problems) or failed)
                message = step.problems.get(node) or f"{step.name} did not run: {output}"
                raise NotPreparedError(node, message, signs)

    def _record_prepared(self, attempt: PendingAttempt) -> None:
        """Record that prepareJob has succeeded, retrying through an outage of the root."""
        for delay in RETRY_DELAYS:
            with suppress(OSError):
                return self._record.insist(Prepared())
            if not attempt.pause(delay):
                break
        return self._record.insist(Prepared())
