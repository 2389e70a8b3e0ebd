"""Starts the standbys, which keep the next attempt's interpreters waiting beside a running one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from dunscaith.engine.host import Host
from dunscaith.engine.observing.nodes import spoiled_nodes
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.errors import DunscaithError
from dunscaith.node.container import REMOVE_TIMEOUT
from dunscaith.node.protocol import PRELOAD
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.spec.preload import find_interpreters
from dunscaith.spec.words import Cause
from dunscaith.supervisor.image import SCRIPTS, entrance
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_code import WAITING, copy_code
from dunscaith.supervisor.node_steps.stages import StageStep
from dunscaith.supervisor.task_config import launcher_environment, write_config

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

Parts = Sequence[tuple[Sequence[str], "Config"]]

# Seconds for which an attempt has the processors to itself, so that its own start is not slowed.
HEAD_START = 3


class Preload:
    """It lasts as long as the supervisor. Whatever goes wrong here only makes a start cold."""

    def __init__(self, host: Host, record: Record, machine: BatchMachine) -> None:
        self._host, self._record, self._machine = host, record, machine
        self._steps: list[StageStep] = []
        self._has_containers = False

    def start(self, claim: Claimed, parts: Parts, masters: Sequence[tuple[str, int]]) -> None:
        """`parts` has the launcher and the config of each part of the running attempt."""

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
        limit = self._machine.monotonic() + REMOVE_TIMEOUT * self._has_containers
        while self._machine.monotonic() < limit and not all(step.is_over for step in self._steps):
            self._machine.sleep(0.1)

    def _start(
        self, record: Record, claim: Claimed, parts: Parts, masters: Sequence[tuple[str, int]]
    ) -> None:
        job, adapter = record.job, self._host.adapter(record.job.adapter)
        spares, scripts = self._spares(record, claim), copy_code(record).scripts
        for at, (launcher, config) in enumerate(parts):
            if "preload" not in config:
                continue
            own = claim.nodes[job.span(at)]
            terms = _terms(record, at) | {"nodes": own, "masters": masters}
            terms["waiting"] = f"{SCRIPTS if job.parts[at].image else scripts}/{WAITING}"
            inside = entrance(self._host, record, claim, at, scripts, lasting=True)
            nodes, environ = sorted({*own, *spares}), launcher_environment(config)
            argv, environment = adapter.node_step(launcher, PRELOAD, nodes, environ)
            path = record.paths.preload / f"{claim.attempt}-{at}.json"
            argv += write_config(record, path, config | {"standby": terms, "entrance": inside})
            log = record.paths.attempt(claim.attempt).stage_log(PRELOAD)
            step = StageStep(PRELOAD, nodes, (argv, environment), self._machine, record.disk, log)
            self._steps.append(step)
            self._has_containers |= bool(config.get("container"))

    def _spares(self, record: Record, claim: Claimed) -> set[str]:
        """The scheduler refuses a step on a node that it has taken out."""
        if not record.job.resilience.spare_nodes:
            return set()
        run = ask_scheduler(self._host, [record])[record.id].run(claim.handle, claim.token)
        return {*(run.nodes if run else ())} - spoiled_nodes(record.state)


def _terms(record: Record, part: int) -> "Json":
    job, ends = record.job, (each.end for each in record.state.since_opening)
    command, worker = find_interpreters(job.parts[part].command)
    restarts = job.policy.restarts(Cause.OUT_OF_MEMORY)
    return {
        "modules": job.resilience.preload,
        "command": asdict(command),
        "worker": worker and asdict(worker),
        # Their memory may cost a restart that a rule provides for, and that only once.
        "yields": not restarts or any(end.ending.host_out_of_memory for end in ends if end),
    }
