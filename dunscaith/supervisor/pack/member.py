"""Supervises one attempt of a packed member, from its claim to the record of its end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from dunscaith.adapter import Allocation, Run
from dunscaith.engine.advance import advance, commit
from dunscaith.engine.backoff import LONGEST_INTERVAL, tries
from dunscaith.engine.context import Caller, Context
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.host import Host
from dunscaith.engine.observing.ending import conclude
from dunscaith.engine.observing.evidence import gather
from dunscaith.engine.observing.notes import note_ending
from dunscaith.engine.observing.stop_race import signals_every_process
from dunscaith.engine.queue_view import QueueView
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import DunscaithError, SchedulerError
from dunscaith.groups.related import hand_over
from dunscaith.policy.classify import success
from dunscaith.policy.evidence import Sign, SupervisorReport
from dunscaith.records.events import Claimed, Ended
from dunscaith.records.record import OutrunError, Record
from dunscaith.records.reports import write_report
from dunscaith.spec.words import Cause
from dunscaith.supervisor.attempt.step import Step
from dunscaith.supervisor.attempts import Waiter
from dunscaith.supervisor.batch_script import PartCommand, say
from dunscaith.supervisor.claim import NotYet
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.preload import Preload
from dunscaith.supervisor.node_steps.preparation import Preparation
from dunscaith.supervisor.supervise import ENDING_RETRY_INTERVAL, sleep_unless_ended

# For the scheduler to end a step whose tasks have not reported.
STEP_END_TIMEOUT = timedelta(seconds=30)


class MemberAttempt:
    """`run` is the pack as the queue showed it at the claim, and `srun` starts the step."""

    def __init__(
        self,
        host: Host,
        record: Record,
        claim: Claimed,
        run: Run,
        srun: Sequence[str],
        machine: BatchMachine,
        has_had_room: Callable[[], bool],
    ) -> None:
        self.record, self.claim, self.machine = record, claim, machine
        self._host, self._run, self._srun = host, replace(run, note=""), srun
        self._witness = Caller(on_compute=True, witnessed=claim.attempt, notify_timeout=0)
        # Set when its end is recorded or given up, and when its step has gone too.
        self.is_concluded = self.is_over = False
        # The scheduler found no room for its step, so it goes to another pack.
        self.is_put_back = False
        self._has_had_room, self._step = has_had_room, list[Step]()

    @property
    def has_launched(self) -> bool:
        return any(step.heartbeat.masters for step in self._step)

    @property
    def end(self) -> Ended | None:
        return self.record.state.attempts[self.claim.attempt - 1].end

    def run(self) -> None:
        host, record, claim, machine = self._host, self.record, self.claim, self.machine
        node = claim.supervisor_node
        allocation = Allocation(claim.handle, claim.restarts, node, (node,))
        preparation = Preparation(host, record, allocation, machine)
        self._step.append(step := Step(host, record, claim, machine))
        commands = [PartCommand([*self._srun], [*record.job.command])]
        report = step.run(commands, preparation, Preload(host, record, machine))
        report = self._put_back_if_no_room(step, report)
        if not machine.terminated_at:  # so that no other attempt starts during the clean-up
            self._clean_up(preparation)
            report = self._with_step_gone(report)
        self._conclude(report)
        self.is_concluded = True
        step.linger()
        self._clean_up(preparation)
        if owes_delivery(record.job, record.state) and not machine.terminated_at:
            reconcile(host, [record], Caller(on_compute=True))
        with suppress(DunscaithError, OSError):
            if record.state.finished and host.root.dependents(record.id):
                hand_over(host, record, Caller(on_compute=True))

    def _clean_up(self, preparation: Preparation) -> None:
        for problem in preparation.clean_up():
            say(f"{self.record.job.name}: {problem}")

    def _put_back_if_no_room(self, step: Step, report: SupervisorReport) -> SupervisorReport:
        """Make a step that could not be placed a requeue, unless no step could ever be placed."""
        adapter = self._host.adapter(self.record.job.adapter)
        if step.heartbeat.masters or not (
            adapter.lacks_room(step.sruns.output()) and self._has_had_room()
        ):
            return report
        self.is_put_back = True
        sign = Sign(cause=Cause.REQUEUED, detail="its pack had no room for its step")
        return report.model_copy(
            update={"signs": (*report.signs, sign), "unheard": (), "tasks": ()}
        )

    def _with_step_gone(self, report: SupervisorReport) -> SupervisorReport:
        """Take the tasks for dead if the scheduler has ended their step before they could report.

        Otherwise the next attempt would have to wait for the end of the whole pack.
        """
        record, claim = self.record, self.claim
        name = step_name(record, claim.attempt)
        for _ in () if report.tasks_dead else tries(self._host, STEP_END_TIMEOUT):
            with suppress(SchedulerError):
                steps = self._host.scheduler(record).steps(claim.handle)
                if steps and name not in steps:  # the batch script is a step too
                    return report.model_copy(update={"tasks_dead": True})
        return report

    def _conclude(self, report: SupervisorReport) -> None:
        """Write the end report, and make passes until the end is recorded or it is time to stop."""
        record, waiter = self.record, Waiter(self._host, say, self._pause)
        is_reported = False
        while True:
            try:
                if not is_reported:
                    write_report(record, self.claim.attempt, report)
                    is_reported = True
                    self._record_success()
                error = (
                    None if self.end else reconcile(self._host, [record], self._witness)[0].error
                )
            except (DunscaithError, OSError) as failure:
                error = DunscaithError(str(failure))
                if not is_reported:  # each time, since another member's note may have replaced it
                    note_ending(self._host, record, self.claim, report)
            if self.end:
                return
            if isinstance(error, SchedulerError):  # which could not free the nodes meanwhile either
                waiter.spent = min(waiter.spent, LONGEST_INTERVAL)
            if not waiter.wait(NotYet(f"{record.job.name}: {error}" if error else "")):
                return

    def _record_success(self) -> None:
        """Record a plain success without asking the scheduler, whose answer could not change it."""
        record = self.record
        if self.machine.terminated_at or signals_every_process(self._host, record):
            return
        record.refresh()
        context = Context(self._host, record, QueueView([self._run]), self._witness)
        with suppress(OutrunError):
            if not self.end and (ending := success(evidence := gather(context))):
                commit(context, conclude(context, ending, evidence))
                advance(context)

    def _pause(self, seconds: float) -> None:
        if self.machine.terminated_at:
            self._host.sleep(min(seconds, ENDING_RETRY_INTERVAL))
        else:
            sleep_unless_ended(self._host, self.machine, seconds)


def step_name(member: Record, attempt: int) -> str:
    return f"member-{member.job.member.index if member.job.member else 0}.attempt-{attempt}"
