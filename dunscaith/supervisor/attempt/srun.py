"""Starts an attempt's shims, with one srun for each part of the job.

A start is retried after a transient refusal by the scheduler, or an outage of the record root.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dunscaith.engine.host import Host
from dunscaith.engine.observing.evidence import LOG_TAIL
from dunscaith.errors import DunscaithError
from dunscaith.node.heartbeat import CONTACT_TIMEOUT
from dunscaith.node.protocol import Order
from dunscaith.records.disk import Disk
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.result_file import note_result_file
from dunscaith.records.snapshot import copy_for_member
from dunscaith.supervisor.attempt.heartbeat import Heartbeat
from dunscaith.supervisor.batch_script import PartCommand, save_batch, say
from dunscaith.supervisor.machine import BatchMachine, Child, kill_srun
from dunscaith.supervisor.node_steps.preparation import RETRY_DELAYS, PendingAttempt, Preparation
from dunscaith.supervisor.script_config import SCRIPT_PART, batch_configs
from dunscaith.supervisor.task_config import (
    ConfiguredPart,
    srun_environment,
    task_config,
    write_config,
    write_hosts,
)

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# In seconds: the total wait for a record root that cannot be written, and the time between tries.
ROOT_TIMEOUT = 600
ROOT_INTERVAL = 2
# Seconds to wait for the remaining output of an srun that has exited.
OUTPUT_TIMEOUT = 0.2


class Invocation(NamedTuple):
    argv: list[str]
    environment: dict[str, str]


def part_tasks(job: ResolvedJob, part: int) -> range:
    """Return the numbers of a part's tasks, which count through the whole job.

    A batch job's part is its monitors, and its script counts as a second part.
    """
    if job.is_batch:
        return range(1) if part == SCRIPT_PART else range(1, job.task_count)
    span = job.span(part)
    return range(span.start * job.tasks_per_node, span.stop * job.tasks_per_node)


class Sruns:
    """The srun process of each part.

    Their output is kept in memory as well as logged, since a full disk must not hide an OOM kill.
    """

    def __init__(self, machine: BatchMachine, disk: Disk, log: Path) -> None:
        self._machine, self._disk, self._log = machine, disk, log
        self._invocations: list[Invocation] = []
        self._children: dict[int, Child] = {}
        self._tail = b""
        self.started_at = 0.0

    @property
    def age(self) -> float:
        return self._machine.monotonic() - self.started_at

    @property
    def any_alive(self) -> bool:
        return any(process.poll() is None for process, _ in self._children.values())

    def start(self, invocations: list[Invocation]) -> None:
        self._invocations = invocations
        self.restart(range(len(invocations)))

    def restart(self, parts: Iterable[int]) -> None:
        self._tail, self.started_at = b"", self._machine.monotonic()
        with suppress(OSError):
            self._disk.write_cache(self._log, b"")
        for part in sorted(parts):
            self._children[part] = self._machine.spawn(*self._invocations[part], self._on_output)

    def exited_parts(self) -> set[int]:
        return {part for part, (process, _) in self._children.items() if process.poll() is not None}

    def output(self) -> str:
        """Return the tail of what the srun processes have printed."""
        for part in self.exited_parts():
            _, reader = self._children[part]
            reader.join(OUTPUT_TIMEOUT)
        return self._tail.decode(errors="replace")

    def terminate(self) -> None:
        for process, _ in self._children.values():
            process.terminate()

    def kill(self, keep_steps: bool) -> None:
        for process, _ in self._children.values():
            kill_srun(process, keep_steps)

    def _on_output(self, block: bytes) -> None:
        self._tail = (self._tail + block)[-LOG_TAIL:]
        with suppress(OSError):
            self._disk.append(self._log, block)


class Launch:
    """Writes the files that the shims read, has the nodes prepared, and starts `Sruns`.

    `pause` answers the heartbeat for some seconds, and returns False if the attempt is being ended.
    """

    def __init__(
        self,
        host: Host,
        record: Record,
        claim: Claimed,
        heartbeat: Heartbeat,
        sruns: Sruns,
        pause: Callable[[float], bool],
    ) -> None:
        self._host, self._record, self._claim, self._job = host, record, claim, record.job
        self._heartbeat, self._sruns, self._pause = heartbeat, sruns, pause
        self._adapter = host.adapter(self._job.adapter)
        self._retry_delays, self._root_wait_left = list(RETRY_DELAYS), ROOT_TIMEOUT
        self.parts: list[ConfiguredPart] = []

    def start(self, commands: Sequence[PartCommand], preparation: Preparation) -> None:
        """Write the shims' files, prepare the nodes, and start each part's srun.

        Raise NotPreparedError if the preparation fails. Errors of the record root and the scheduler
        pass through.
        """
        invocations = None
        for _ in range(2):  # an outage may have ended just before the root is tried
            with suppress(OSError, DunscaithError):
                invocations = self._write_files(commands)
                break
            self._await_root()
        invocations = invocations or self._write_files(commands)
        preparation.run(PendingAttempt(self._claim, self.parts, self._pause))
        self._sruns.start(invocations)
        self._heartbeat.reset_idle_timer()

    def retry_exited(self) -> set[int]:
        """Restart the sruns that a transient error ended before any of their shims was heard.

        Return the tasks whose srun has exited and was not restarted.
        """
        heartbeat, parts = self._heartbeat, self._sruns.exited_parts()
        tasks = {task for part in parts for task in part_tasks(self._job, part)}
        has_begun = heartbeat.order > Order.WAIT or tasks & heartbeat.shims.keys()
        if parts and not has_begun and self._retry_delays and self._is_failure_transient():
            self._pause(self._retry_delays.pop(0))
            self._await_root()
            with suppress(OSError):
                self._sruns.restart(self._sruns.exited_parts())
                heartbeat.reset_idle_timer()
                return set()
        return tasks

    def _write_files(self, commands: Sequence[PartCommand]) -> list[Invocation]:
        """Write what the shims read, and return the invocation of each part's srun."""
        record, claim, job = self._record, self._claim, self._job
        self.parts, invocations = [], []
        copy_for_member(record)
        _make_log_directory(record, claim.attempt)
        record.make_directory(record.paths.attempt(claim.attempt).ends)
        note_result_file(record, claim.attempt)
        write_hosts(record, claim.attempt, ())
        if self._heartbeat.heirs:
            save_batch(record, claim.token, commands)
        for part, (srun, scripted) in enumerate(commands):
            # An update that needed no new allocation is newer than the batch script.
            command = job.parts[part].command if job.revision else scripted
            config = task_config(self._host, record, claim, part, command, self._heartbeat)
            if job.is_batch:
                return self._write_batch_files(srun, config)
            shim = write_config(record, record.paths.task_config(claim.attempt, part), config)
            self.parts.append(ConfiguredPart(srun, config))
            # If the scheduler takes the first node out, only the shims can carry the job on.
            if job.resilience.spare_nodes and job.policy.leased:
                srun = self._adapter.no_kill(srun)
            nodes, environ = claim.nodes[job.span(part)], srun_environment(config)
            argv, environment = self._adapter.step(srun, claim.attempt, nodes, environ)
            invocations.append(Invocation([*argv, *shim], environment))
        return invocations

    def _write_batch_files(self, srun: Sequence[str], base: "Config") -> list[Invocation]:
        """Return the invocations of the monitors' srun and of the script's shim."""
        record, claim = self._record, self._claim
        configs = batch_configs(self._host, record, claim, base)
        monitor, script = (
            write_config(record, record.paths.task_config(claim.attempt, part), config)
            for part, config in enumerate(configs)
        )
        self.parts.append(ConfiguredPart(srun, configs[0]))
        name, environ = f"attempt-{claim.attempt}", srun_environment(configs[0])
        argv, environment = self._adapter.node_step(srun, name, claim.nodes, environ)
        monitors = Invocation([*argv, *monitor], environment)
        if not self._job.is_packed:
            return [monitors, Invocation(script, dict(os.environ))]
        argv, environment = self._adapter.step(srun, claim.attempt, claim.nodes, environ)
        return [monitors, Invocation([*argv, *script], environment)]

    def _is_failure_transient(self) -> bool:
        if self._adapter.is_transient(self._sruns.output()):
            return True
        # A shim reads its code from the root, so an outage fails srun. A later exit is not
        # retried, since a shim that has had time to give up may have written its report.
        is_early = self._sruns.age < CONTACT_TIMEOUT
        return is_early and self._pause(0) and not self._record.is_writable()

    def _await_root(self) -> None:
        record = self._record
        while self._root_wait_left > 0 and not record.is_writable() and self._pause(ROOT_INTERVAL):
            self._root_wait_left -= ROOT_INTERVAL


def _make_log_directory(record: Record, attempt: int) -> None:
    """Make the directory for the tasks' logs. With a `logDir`, the record gets a link to it."""
    paths, home = record.paths.attempt(attempt), record.job.log_home
    if home and not os.path.lexists(paths.logs):
        target = Path(home, f"attempt-{attempt}")
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            say(f"logDir cannot be written, so the logs go to {paths.logs}: {error}")
        else:
            record.make_directory(paths.directory)
            paths.logs.symlink_to(target)
    record.make_directory(paths.logs)
