"""prepareJob, prepareNode and cleanUpNode, over the life of one allocation."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.adapter import Allocation, Phase
from dunscaith.engine.host import Host
from dunscaith.engine.observing.nodes import spoiled_nodes
from dunscaith.engine.observing.takeover import SUCCESSOR
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.node.protocol import CLEAN_UP, PREPARE_JOB, PREPARE_NODE
from dunscaith.policy.evidence import Sign
from dunscaith.records.events import Claimed, Prepared
from dunscaith.records.record import Record
from dunscaith.records.snapshot import trim_copy
from dunscaith.spec.words import Cause
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.stages import StageStep
from dunscaith.supervisor.task_config import launcher_environment, write_config

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# All in seconds.
GLANCE = 0.1
# A pass cancels a job that stays for longer than two minutes after its end.
CLEAN_UP_LIMIT = 100
LAUNCHER_LIMIT = 2
# Between tries of a step that was refused for a passing reason, or of a write to the root.
RETRIES = (1, 2, 4, 8, 15, 30, 30, 30)


@dataclass
class NotPreparedError(Exception):
    node: str
    message: str
    signs: tuple[Sign, ...] = ()


@dataclass(frozen=True)
class Occasion:
    """The attempt that is about to be launched, with each part's launcher and config."""

    claim: Claimed
    parts: Sequence[tuple[Sequence[str], "Config"]]
    # Waits for so many seconds, and is false once the attempt is being ended.
    pause: Callable[[float], bool]


class Preparation:
    def __init__(
        self, host: Host, record: Record, allocation: Allocation, machine: BatchMachine
    ) -> None:
        self._record, self._allocation, self._machine = record, allocation, machine
        self._host = host
        self._adapter, launch = host.adapter(record.job.adapter), record.job.launch
        self._lines = {
            PREPARE_JOB: launch.prepare_job,
            PREPARE_NODE: launch.prepare_node,
            # What waits to clean up also keeps other jobs from deleting what was prepared.
            CLEAN_UP: launch.clean_up_node or (("",) if launch.prepare_node else ()),
        }
        self._steps: list[StageStep] = []
        self._configs: list[Path] = []

    def run(self, occasion: Occasion) -> None:
        """Do what is still to do. Raises NotPreparedError."""
        if self._record.author.role == SUCCESSOR:
            return  # every node is prepared, and the first supervisor's steps outlive it
        try:
            self._prepare(occasion)
        finally:  # they hold the job's variables
            for path in self._configs:
                self._record.disk.discard(path)

    def clean_up(self) -> list[str]:
        """Returns what went wrong."""
        steps, self._steps = self._steps, []
        cleaning = [step for step in steps if step.name == CLEAN_UP]
        gone = spoiled_nodes(self._record.state) if cleaning else set()
        self._release(cleaning, CLEAN_UP_LIMIT, lambda step: step.that_said("waiting") - gone)
        self._release(steps, LAUNCHER_LIMIT, lambda step: step.nodes)
        for step in steps:
            step.kill(bool(self._record.job.roles))
        self._trim_snapshot()
        return [f"on {node}: {text}" for step in cleaning for node, text in step.problems.items()]

    def _trim_snapshot(self) -> None:
        """A cleanUpNode may have been left to another job, which still needs its scripts."""
        state = self._record.state
        end = state.attempt.end if state.finished else None
        is_mine = end is not None and end.tasks_dead and end.by == self._record.author
        if is_mine and not self._record.job.launch.clean_up_node:
            with suppress(OSError):
                trim_copy(self._record)

    def _prepare(self, occasion: Occasion) -> None:
        claim, state, self._configs = occasion.claim, self._record.state, []
        if self._lines[PREPARE_JOB] and not state.prepared:
            # On the supervisor's node, where it can be ended even if that node is cut off.
            if not self._that_said(PREPARE_JOB, "done"):
                self._run(PREPARE_JOB, {claim.supervisor_node}, occasion)
            self._record_prepared(occasion)
        nodes = {*claim.nodes, *self._allocation.nodes} - spoiled_nodes(state) - self._lost(claim)
        # A signal that was sent by hand makes a node clean up while its allocation goes on.
        if self._that_said(CLEAN_UP, "done", "failed"):
            self.clean_up()
        self._run(CLEAN_UP, nodes - self._that_said(CLEAN_UP, "waiting"), occasion)
        self._run(PREPARE_NODE, nodes - self._that_said(PREPARE_NODE, "done"), occasion)
        self._lost(claim)

    def _lost(self, claim: Claimed) -> set[str]:
        """The spares that the scheduler has taken out. Raises for a node of the attempt's own."""
        record = self._record
        # A job without spares is ended instead.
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
        self, steps: list[StageStep], limit: float, awaited: Callable[[StageStep], Collection[str]]
    ) -> None:
        for step in steps:
            step.release()
        until = self._machine.monotonic() + limit
        while any(awaited(step) and not step.is_over for step in steps):
            if self._machine.monotonic() > until:
                return
            self._machine.sleep(GLANCE)

    def _that_said(self, name: str, *words: str) -> set[str]:
        return {
            node for step in self._steps if step.name == name for node in step.that_said(*words)
        }

    def _run(self, name: str, nodes: set[str], occasion: Occasion) -> None:
        """Returns when each node has succeeded or, for cleanUpNode, is waiting."""
        for retry in (*RETRIES, 0) if nodes and self._lines[name] else ():
            steps = self._start(name, nodes, occasion)
            while not all(map(self._has_answered, steps)):
                if not occasion.pause(GLANCE):
                    raise NotPreparedError(min(nodes), f"{name} was cut short")
            refused = [s for s in steps if not s.words and self._adapter.is_transient(s.output)]
            if not (len(refused) == len(steps) and retry and occasion.pause(retry)):
                return self._judge(steps)
        return None

    def _start(self, name: str, nodes: set[str], occasion: Occasion) -> list[StageStep]:
        record, claim, adapter, steps = self._record, occasion.claim, self._adapter, []
        for part, (launcher, config) in enumerate(occasion.parts):
            members = claim.nodes[record.job.span(part)] if record.job.roles else nodes
            if chosen := sorted(nodes.intersection(members)):
                self._configs.append(path := record.paths.stage_config(claim.attempt, part, name))
                stage = {"name": name, "lines": self._lines[name]}
                environ = launcher_environment(config)
                argv, environment = adapter.node_step(launcher, name, chosen, environ)
                argv += write_config(record, path, config | {"stage": stage})
                log = record.paths.attempt(claim.attempt).stage_log(name)
                terms = (argv, environment)
                steps.append(StageStep(name, chosen, terms, self._machine, record.disk, log))
                self._steps.append(steps[-1])
        return steps

    def _has_answered(self, step: StageStep) -> bool:
        lost = any(s.cause is Cause.NODE_LOST for s in self._adapter.read_step_log(step.output)[0])
        return lost or step.is_over or step.words.keys() >= set(step.nodes)

    def _judge(self, steps: list[StageStep]) -> None:
        for step in steps:
            if failed := set(step.nodes) - step.that_said("done", "waiting"):
                signs, output = self._adapter.read_step_log(step.output)
                node = min(failed.intersection(step.problems) or failed)
                message = step.problems.get(node) or f"{step.name} did not run: {output}"
                raise NotPreparedError(node, message, signs)

    def _record_prepared(self, occasion: Occasion) -> None:
        for retry in RETRIES:
            with suppress(OSError):
                return self._record.insist(Prepared())
            if not occasion.pause(retry):
                break
        return self._record.insist(Prepared())
