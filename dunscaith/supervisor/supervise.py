"""Supervises a job for the life of one allocation, in the batch script's process or a successor."""

from collections.abc import Sequence
from contextlib import suppress

from dunscaith.adapter import Allocation, Handle
from dunscaith.engine.context import Caller
from dunscaith.engine.delivery import owes_delivery
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, readable
from dunscaith.groups.related import hand_over
from dunscaith.policy.evidence import Outcome, SupervisorReport
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.supervisor.attempt.step import Step
from dunscaith.supervisor.attempts import Attempts
from dunscaith.supervisor.batch_script import PartCommand, say
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_steps.preload import Preload
from dunscaith.supervisor.node_steps.preparation import Preparation
from dunscaith.supervisor.node_steps.roll_call import absent_nodes

# Seconds between tries, once the scheduler is about to kill this process.
ENDING_RETRY_INTERVAL = 0.25
# Seconds between the passes of a supervisor that has been replaced.
WATCH_INTERVAL = 60


def sleep_unless_ended(
    host: Host, machine: BatchMachine, seconds: float, handled: float | None = None
) -> None:
    """Sleep until the time is up or an ending signal comes.

    `handled` is the time of an earlier ending signal, which does not cut the sleep short.
    """
    until = host.monotonic() + seconds
    while (left := until - host.monotonic()) > 0 and machine.terminated_at == handled:
        host.sleep(min(left, 1))


def supervise(
    host: Host,
    record: Record,
    allocation: Allocation,
    token: str,
    commands: Sequence[PartCommand],
    machine: BatchMachine,
) -> bool:
    """Run attempts while the job can use this allocation. Return whether the job succeeded."""
    step: Step | None = None
    handled: float | None = None
    preparation = Preparation(host, record, allocation, machine)
    preload = Preload(host, record, machine)

    def clean_up() -> None:
        preload.release()
        for problem in preparation.clean_up():
            say(problem)

    def run_attempt(claim: Claimed, unsettled: bool) -> SupervisorReport:
        nonlocal step
        if unsettled or owes_delivery(record.job, record.state):
            machine.background(attempts.catch_up)
        step = Step(host, record, claim, machine)
        report = step.run(commands, preparation, preload)
        finished = (t.outcome is Outcome.EXITED_ZERO and not t.signalled_at for t in report.tasks)
        if sum(finished) == record.job.task_count:
            clean_up()  # no restart can follow, and whoever waits for the job finds it done
        return report

    def pause(seconds: float) -> None:
        nonlocal handled
        signalled_at = machine.terminated_at
        if signalled_at and machine.monotonic() < signalled_at + record.job.kill_wait:
            seconds = min(seconds, ENDING_RETRY_INTERVAL)
        sleep_unless_ended(host, machine, seconds, handled)
        handled = machine.terminated_at

    def roll_call(nodes: set[str], needed: int) -> set[str] | None:
        return absent_nodes(host, record.job, commands[0].srun, machine, nodes, needed)

    attempts = Attempts(host, record, allocation, token, run_attempt, say, pause, roll_call)
    succeeded = attempts.run()
    if attempts.is_replaced:
        say("another node has taken over; this process stays, since its exit would end the job")
        _watch_successor(host, record, machine)
        clean_up()
        return False
    if is_kept := record.state.kept_until is not None:  # by `debug`, so it must not be cancelled
        hand_over_from(host, record, None)
    elif machine.terminated_at:  # this process may be killed during a save or a clean-up
        hand_over_from(host, record, allocation.handle)
    if step:
        step.linger()
        _keep_for_debug(host, record, machine)
    clean_up()
    if not is_kept:
        hand_over_from(host, record, allocation.handle)
    return succeeded


def _watch_successor(host: Host, record: Record, machine: BatchMachine) -> None:
    """Make passes until the job ends, in case the successor is lost.

    The sentinels make none, since they still hear this node.
    """
    while True:
        sleep_unless_ended(host, machine, WATCH_INTERVAL)
        if machine.terminated_at:
            return
        with suppress(DunscaithError, OSError):
            follow_up(host, record, Caller(on_compute=True, notify_timeout=0))


def hand_over_from(host: Host, record: Record, own: Handle | None) -> None:
    """Start the jobs that wait for this job.

    `own` is this process's Slurm job, if it may be cancelled to get under a submit limit.
    """
    state = record.state
    if not state.is_closed and state.attempt.handle == own:
        own = None  # this Slurm job has been requeued to run the next attempt
    try:
        results = hand_over(host, record, Caller(own=own, on_compute=True, leaving=True))
    except (DunscaithError, OSError) as error:
        say(f"what waits for this job is left to `dunscaith reconcile`: {readable(error)}")
        return
    for result in (each for each in results if each.error):
        say(f"job {result.record.id} is left to `dunscaith reconcile`: {result.error}")


def _keep_for_debug(host: Host, record: Record, machine: BatchMachine) -> None:
    """Hold the allocation for as long as the record says that `debug` keeps it."""
    if until := record.state.kept_until:
        say(f"debug keeps the nodes until {until:%F %TZ}")
    while until and host.root.now() < until and not machine.terminated_at:
        host.sleep(1)
        with suppress(DunscaithError, OSError):
            until = record.refresh().kept_until if record.has_news() else until
