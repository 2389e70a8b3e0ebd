"""Gets an attempt's shims started, through a passing refusal or an outage of the record root."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.node.heartbeat import CONTACT_TIMEOUT
from dunscaith.node.protocol import Order
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.records.snapshot import copy_for_member
from dunscaith.supervisor.attempt.heartbeat import Heartbeat, TaskState
from dunscaith.supervisor.attempt.srun import Launchers, PartCommand
from dunscaith.supervisor.batch import write_batch
from dunscaith.supervisor.logs import make_logs
from dunscaith.supervisor.node_steps.preparation import Occasion, Preparation
from dunscaith.supervisor.task_config import (
    launcher_environment,
    task_config,
    write_config,
    write_hosts,
)

if TYPE_CHECKING:
    from dunscaith.node.protocol import Config

# All in seconds.
PAUSES = (1, 2, 4, 8, 15, 30, 30, 30)
ROOT_PATIENCE = 600
ROOT_RETRY = 2


class Launch:
    """`pause` keeps the heartbeat for so many seconds, and is false once the job is being ended."""

    def __init__(
        self,
        host: Host,
        record: Record,
        claim: Claimed,
        heartbeat: Heartbeat,
        launchers: Launchers,
        pause: Callable[[float], bool],
    ) -> None:
        self._host, self._record, self._claim, self._job = host, record, claim, record.job
        self._heartbeat, self._launchers, self._pause = heartbeat, launchers, pause
        self._adapter = host.adapter(self._job.adapter)
        self._pauses, self._patience = list(PAUSES), ROOT_PATIENCE
        # The launcher and the config of each.
        self.parts: list[tuple[Sequence[str], Config]] = []

    def start(self, commands: Sequence[PartCommand], preparation: Preparation) -> None:
        """Raises NotPreparedError, besides the errors of the root and the scheduler."""
        terms = None
        for _ in range(2):  # an outage may have ended just before the root is tried
            with suppress(OSError, DunscaithError):
                terms = self._prepare(commands)
                break
            self._await_root()
        terms = terms or self._prepare(commands)
        preparation.run(Occasion(self._claim, self.parts, self._pause))
        self._launchers.start(terms)
        self._heartbeat.expect_output()

    def stranded(self) -> set[int]:
        """The tasks whose launcher has exited. One that started nothing may be started again."""
        heartbeat, parts = self._heartbeat, self._launchers.exited()
        tasks = {task for part in parts for task in self.tasks(part)}
        begun = heartbeat.order > Order.WAIT or tasks & heartbeat.members.keys()
        if parts and not begun and self._pauses and self._will_pass():
            self._pause(self._pauses.pop(0))
            self._await_root()
            with suppress(OSError):
                self._launchers.restart(self._launchers.exited())
                heartbeat.expect_output()
                return set()
        return tasks

    def tasks(self, part: int) -> range:
        span, each = self._job.span(part), self._job.tasks_per_node
        return range(span.start * each, span.stop * each)

    def name_pods(self) -> None:
        """Once every shim has been heard, and so its address is known."""
        if self._job.roles:
            addresses = [self.address(each) for _, each in sorted(self._heartbeat.members.items())]
            with suppress(OSError):
                write_hosts(self._record, self._claim.attempt, addresses)

    def master_address(self, first: TaskState) -> str:
        return self._job.host_name(first.node) if self._job.rendezvous_host else self.address(first)

    def address(self, member: TaskState) -> str:
        """An address of its node that another node has been seen to reach."""
        if member.node != self._claim.supervisor_node:
            return str(member.address[0]).removeprefix("::ffff:")
        others = (each.via for each in self._heartbeat.members.values() if each.node != member.node)
        return next(others, member.via)

    def _prepare(self, commands: Sequence[PartCommand]) -> list[tuple[list[str], dict[str, str]]]:
        """Write what the shims read. Returns each launcher's argv and environment."""
        record, claim, terms, self.parts = self._record, self._claim, [], []
        copy_for_member(record)
        make_logs(record, claim.attempt)
        record.make_directory(record.paths.attempt(claim.attempt).ends)
        write_hosts(record, claim.attempt, ())
        if self._heartbeat.heirs:
            write_batch(record, claim.token, commands)
        for part, (launcher, scripted) in enumerate(commands):
            # The script is older than a change that needed no new allocation.
            command = self._job.parts[part].command if self._job.revision else scripted
            config = task_config(self._host, record, claim, part, command, self._heartbeat)
            shim = write_config(record, record.paths.task_config(claim.attempt, part), config)
            self.parts.append((launcher, config))
            nodes = claim.nodes[self._job.span(part)]
            environ = launcher_environment(config)
            argv, environment = self._adapter.step(
                self._outlasting(launcher), claim.attempt, nodes, environ
            )
            terms.append(([*argv, *shim], environment))
        return terms

    def _outlasting(self, launcher: Sequence[str]) -> Sequence[str]:
        """If the first node is taken out, only the shims are left to carry the job on."""
        wanted = self._job.resilience.spare_nodes and self._job.policy.leased
        return self._adapter.no_kill(launcher) if wanted else launcher

    def _will_pass(self) -> bool:
        if self._adapter.is_transient(self._launchers.output()):
            return True
        # A shim reads its code from the root. One that has had time to give up may have reported.
        early = self._launchers.age < CONTACT_TIMEOUT
        return early and self._pause(0) and not self._record.is_writable()

    def _await_root(self) -> None:
        while self._patience > 0 and not self._record.is_writable() and self._pause(ROOT_RETRY):
            self._patience -= ROOT_RETRY
