"""Replaces a lost supervisor with a successor on another node of the same allocation.

A few shims are named as heirs. When an heir loses the supervisor, it starts a successor. The
successor that records the attempt's end and its restart is the supervisor from then on, and the
record lets only one of them do that.
"""

from contextlib import suppress
from threading import Event

from dunscaith.adapter import SUCCESSORS_STEP, Allocation
from dunscaith.engine.backoff import backoff
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import restarter, takeover_wait
from dunscaith.engine.reconcile import reconcile
from dunscaith.engine.request import runtime_argv
from dunscaith.errors import DunscaithError
from dunscaith.records.record import Record
from dunscaith.supervisor.batch_script import load_batch, say
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.machine import BatchMachine, kill_srun, spawn
from dunscaith.supervisor.node_steps.starter import NodeStep
from dunscaith.supervisor.supervise import sleep_unless_ended, supervise

# What a successor prints first.
STARTED = b"dunscaith: a successor has started\n"
# All in seconds.
START_TIMEOUT = 30
FIRST_INTERVAL = 0.3
RETRY_INTERVAL = 5


def start_successor(host: Host, record: Record, node: str, token: str, attempt: int) -> None:
    """Start a successor on a node, in a job step of its own, and leave it running.

    It cannot stay in the heir's step, which is the lost attempt's and may be killed at any moment.
    """
    job, batch = record.job, load_batch(record, token)
    command = [*runtime_argv(job.python, host.root.paths, "take-over", token), str(attempt)]
    step = NodeStep(SUCCESSORS_STEP, [node], batch.commands[0].srun, batch.environ, command)
    started = Event()

    def on_output(block: bytes) -> None:
        if STARTED in block:
            started.set()
        else:
            say(block.decode(errors="replace").strip())

    process, _ = step.start(host.adapter(job.adapter), spawn, on_output)
    if started.wait(START_TIMEOUT):
        kill_srun(process, keep_step=True)


def take_over(
    host: Host, record: Record, allocation: Allocation, token: str, lost: int, machine: BatchMachine
) -> None:
    """Make passes until attempt `lost` has ended, and then perhaps become the supervisor.

    This process becomes the supervisor if it is the one that recorded the decision to restart.
    There is no timeout, since it may be the last process that looks after the attempt.
    """
    caller = Caller(own=allocation.handle, on_compute=True, heir_to=lost, notify_timeout=0)
    intervals = backoff(FIRST_INTERVAL, factor=1.3)
    while not machine.terminated_at:
        reconcile(host, [record], caller)
        if restarter(record.state, lost) == record.author:
            say(f"{allocation.node} takes over from the supervisor of attempt {lost}")
            machine.has_notice = True  # SIGURG goes only to the batch script
            supervise(host, record, allocation, token, load_batch(record, token).commands, machine)
            return
        if record.state.finished or len(record.state.attempts) > lost:
            return
        sleep_unless_ended(host, machine, next(intervals))


def after_successor_exit(host: Host, record: Record, has_crashed: bool) -> None:
    """Make passes over the job after a successor's exit, so that its nodes are freed.

    The scheduler ends a job when its batch script exits, but not when a successor does.
    """
    if has_crashed:
        host.sleep(takeover_wait(record.job).total_seconds())
    while True:
        with suppress(DunscaithError, OSError):
            return say(follow_up(host, record, Caller(on_compute=True, has_waited=has_crashed)))
        host.sleep(RETRY_INTERVAL)
