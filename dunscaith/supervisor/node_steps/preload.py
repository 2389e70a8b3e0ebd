"""Starts the standbys, which keep the next attempt's interpreters waiting beside a running one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from dunscaith.engine.host import Host
from dunscaith.engine.observing.bad_nodes import bad_in_allocation
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.errors import DunscaithError
from dunscaith.node.container import REMOVE_TIMEOUT
from dunscaith.node.protocol import PRELOAD
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.preload import find_interpreters
from dunscaith.spec.words import Cause
from dunscaith.supervisor.image import SCRIPTS, container_argv
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_code import WAITING, copy_code
from dunscaith.supervisor.node_steps.starter import RunningShims, shim_step
from dunscaith.supervisor.task_config import ConfiguredPart

if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# The address and the port at which each part's workers meet.
Masters = Sequence[tuple[str, int]]

# Seconds for which an attempt has the processors to itself, so that its own start is not slowed.
PRELOAD_DELAY = 3


class Preload:
    """The standbys of one supervisor's attempts. An error here only makes the next start cold."""

    def __init__(self, host: Host, record: Record, machine: BatchMachine) -> None:
        self._host, self._record, self._machine = host, record, machine
        self._steps: list[RunningShims] = []
        self._has_containers = False

    def start(self, claim: Claimed, parts: Sequence[ConfiguredPart], masters: Masters) -> None:
        """Start standbys, in a thread, on the nodes of the running attempt and on the spares."""

        def start() -> None:
            with suppress(DunscaithError, OSError):
                record = self._host.root.record(self._record.id)
                if record.refresh().attempt.number == claim.attempt:
                    self._start(record, claim, parts, masters)

        self._steps = [step for step in self._steps if not step.is_over]
        self._machine.background(start)  # the root must not stall the heartbeat

    def release(self) -> None:
        """Tell the standbys that no attempt will follow, and let them remove their containers."""
        for step in self._steps:
            step.release()
        if not self._has_containers:
            return
        limit = self._machine.monotonic() + REMOVE_TIMEOUT
        while self._machine.monotonic() < limit and not all(step.is_over for step in self._steps):
            self._machine.sleep(0.1)

    def _start(
        self, record: Record, claim: Claimed, parts: Sequence[ConfiguredPart], masters: Masters
    ) -> None:
        job, adapter = record.job, self._host.adapter(record.job.adapter)
        usable, scripts = self._usable_nodes(record, claim), copy_code(record).scripts
        for index, (srun, config) in enumerate(parts):
            if "preload" not in config:
                continue
            own = claim.nodes[job.span(index)]
            standby = _standby_config(record, index) | {"nodes": own, "masters": masters}
            standby["waiting"] = f"{SCRIPTS if job.parts[index].image else scripts}/{WAITING}"
            inside = container_argv(self._host, record, claim, index, scripts, all_attempts=True)
            part = ConfiguredPart(srun, config | {"standby": standby, "entrance": inside})
            path = record.paths.preload / f"{claim.attempt}-{index}.json"
            step = shim_step(record, PRELOAD, sorted({*own, *usable}), part, path)
            self._steps.append(RunningShims(step, adapter, self._machine, record, claim.attempt))
            self._has_containers |= bool(config.get("container"))

    def _usable_nodes(self, record: Record, claim: Claimed) -> set[str]:
        """Ask which good nodes the job still has, since srun refuses a node that was taken out."""
        if not record.job.resilience.spare_nodes:
            return set()
        run = ask_scheduler(self._host, [record])[record.id].run(claim.handle, claim.token)
        return {*(run.nodes if run else ())} - bad_in_allocation(record.state)


def _standby_config(record: Record, part: int) -> "Json":
    job, ends = record.job, (each.end for each in record.state.since_opening)
    command, worker = find_interpreters(job.parts[part].command)
    restarts = job.policy.restarts(Cause.OUT_OF_MEMORY)
    return {
        "modules": job.resilience.preload,
        "command": asdict(command),
        "worker": worker and asdict(worker),
        # Let the OOM killer take the standbys first, unless a restart rule covers OOM and no
        # attempt has run out of memory yet.
        "yields": not restarts or any(end.ending.host_out_of_memory for end in ends if end),
    }
