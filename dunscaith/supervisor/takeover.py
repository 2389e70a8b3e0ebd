"""Another node takes the place of a supervisor that is lost, in the same allocation.

An heir is a shim that has given its supervisor up. It starts a successor in a step of its own. The
successor that records the attempt's end and its restart is the supervisor from then on, and the
record lets only one do that.
"""

import subprocess
from contextlib import suppress
from threading import Event

from dunscaith.adapter import SUCCESSORS_STEP, Allocation
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import restarter, takeover_wait
from dunscaith.engine.queueing.request import runtime_argv
from dunscaith.engine.reconcile import LONGEST_INTERVAL, reconcile
from dunscaith.errors import DunscaithError
from dunscaith.records.record import Record
from dunscaith.supervisor.batch import read_batch
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.logs import say
from dunscaith.supervisor.machine import BatchMachine, kill_launcher
from dunscaith.supervisor.supervise import sleep_unless_ended, supervise

# What a successor prints first.
STARTED = b"dunscaith: a successor has started\n"
# All in seconds.
LAUNCH_LIMIT = 30
FIRST_INTERVAL = 0.3
RETRY = 5


def start_successor(host: Host, record: Record, node: str, token: str, attempt: int) -> None:
    """The heir's own step is the lost attempt's, and may be killed at any moment."""
    job, batch = record.job, read_batch(record, token)
    adapter = host.adapter(job.adapter)
    launcher = batch.commands[0].launcher
    argv, environment = adapter.node_step(launcher, SUCCESSORS_STEP, [node], batch.environ)
    argv += [*runtime_argv(job.python, host.root.paths, "take-over", token), str(attempt)]
    started = Event()

    def heard(block: bytes) -> None:
        if STARTED in block:
            started.set()
        else:
            say(block.decode(errors="replace").strip())

    process, _ = BatchMachine.spawn(argv, environment, heard, subprocess.DEVNULL)
    if started.wait(LAUNCH_LIMIT):
        kill_launcher(process, spare_step=True)


def take_over(
    host: Host, record: Record, allocation: Allocation, token: str, lost: int, machine: BatchMachine
) -> None:
    """`lost` is the attempt whose supervisor is gone.

    It waits for as long as that attempt lasts, since it may be the last to see to it.
    """
    caller = Caller(own=allocation.handle, on_compute=True, heir_to=lost, notify_timeout=0)
    interval = FIRST_INTERVAL
    while not machine.terminated_at:
        reconcile(host, [record], caller)
        if restarter(record.state, lost) == record.author:
            say(f"{allocation.node} takes over from the supervisor of attempt {lost}")
            machine.has_notice = True  # that goes to the batch script
            supervise(host, record, allocation, token, read_batch(record, token).commands, machine)
            return
        if record.state.finished or len(record.state.attempts) > lost:
            return
        sleep_unless_ended(host, machine, interval)
        interval = min(interval * 1.3, LONGEST_INTERVAL)


def see_out(host: Host, record: Record, has_crashed: bool) -> None:
    """Follows a successor's exit, which unlike a batch script's would leave the nodes allocated."""
    if has_crashed:
        host.sleep(takeover_wait(record.job).total_seconds())
    while True:
        with suppress(DunscaithError, OSError):
            return say(follow_up(host, record, Caller(on_compute=True, has_waited=has_crashed)))
        host.sleep(RETRY)
