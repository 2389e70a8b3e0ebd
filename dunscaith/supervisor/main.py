"""Starts the process that a verb of `python -m dunscaith.runtime` names."""

import os
import resource
import select
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.takeover import PACK_NODE, SUCCESSOR
from dunscaith.errors import DunscaithError, RecordError
from dunscaith.node import processes
from dunscaith.node.machine import ENDING_SIGNALS
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.supervisor.batch_script import load_batch, parse_commands, say
from dunscaith.supervisor.follow_up import follow_up
from dunscaith.supervisor.machine import BatchMachine
from dunscaith.supervisor.node_code import read_code
from dunscaith.supervisor.pack.lead import lead
from dunscaith.supervisor.pack.loop import work
from dunscaith.supervisor.sentinel import Sentinel
from dunscaith.supervisor.supervise import supervise
from dunscaith.supervisor.takeover import STARTED, after_successor_exit, start_successor, take_over

# By verb, the role that the process has as an author of events.
ROLES = {
    "supervise": "supervisor",
    "follow-up": "follow-up",
    "pack": "supervisor",
    "pack-node": PACK_NODE,
    "sentinel": "sentinel",
    "rescue": "shim",
    "heir": "shim",
}


def _open_record(role: str, directory: str, token: str) -> tuple[Host, Record]:
    root = Root(Path(directory), role)
    if not root.exists:
        raise DunscaithError(f"launch-failed: this node cannot see the record root {directory}")
    return Host(root.open_to_act()), root.record(token.partition("-")[0])


def main(verb: str, directory: str, token: str, attempt: str = "") -> bool:
    """Run a verb for the job that has this token, and return whether to exit with 0."""
    if verb == "take-over":
        return _run_successor(directory, token, int(attempt))
    host, record = _open_record(ROLES[verb], directory, token)
    try:
        job = record.job
    except RecordError as error:
        if verb in ("supervise", "pack") or record.disk.modified(record.paths.job) is None:
            raise
        say(str(error))  # no later try could read it either
        return True
    allocation = host.adapter(job.adapter).allocation(os.environ, job.cluster)
    if verb == "supervise":
        read_code()
        if job.is_batch:
            processes.rename()
        commands = parse_commands(sys.stdin.buffer.read())
        return supervise(host, record, allocation, token, commands, BatchMachine())
    if verb in ("pack", "pack-node"):
        read_code()
        processes.rename()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # each member holds several
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if verb == "pack":
        commands = parse_commands(sys.stdin.buffer.read())
        return lead(host, record, allocation, token, commands, BatchMachine())
    if verb == "pack-node":
        _restore_environment(record, token)
        work(host, record, allocation, token, BatchMachine())
        return True
    if verb == "sentinel":
        start = partial(start_successor, host, record, allocation.node, token)
        Sentinel(host, record, allocation, token, start).run(BatchMachine(), _hears_first_node)
        return True
    if verb == "heir":
        with suppress(DunscaithError, OSError):  # the pass below then resubmits
            start_successor(host, record, allocation.node, token, int(attempt))
    # A shim that has lost its supervisor has to cancel the very job that it runs in.
    own = allocation.handle if verb == "follow-up" else None
    if own:  # it may cancel itself to get under a submit limit, and must survive to submit
        signal.signal(signal.SIGTERM, lambda number, frame: None)
    say(follow_up(host, record, Caller(own=own, on_compute=True)))
    return True


def _restore_environment(record: Record, token: str) -> None:
    """Take the batch script's variables in place of this step's, to start other steps with."""
    environ = load_batch(record, token).environ
    os.environ.clear()
    os.environ.update(environ)


def _hears_first_node() -> bool:
    """Tell whether the batch script has written to this sentinel's stdin since the last call.

    The script writes a line every few seconds while the supervisor's process lives.
    """
    return bool(select.select([0], [], [], 0)[0] and os.read(0, 4096))


def _run_successor(directory: str, token: str, attempt: int) -> bool:
    """Fork a successor, which may become the supervisor, and free the nodes after its exit."""
    host, record = _open_record("shim", directory, token)
    own = host.adapter(record.job.adapter).allocation(os.environ, record.job.cluster)
    _restore_environment(record, token)
    with record.paths.attempt(attempt).successor_log(own.node).open("ab") as log:
        os.write(1, STARTED)
        for number in (1, 2):
            os.dup2(log.fileno(), number)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)
    if not (child := os.fork()):
        read_code()
        take_over(*_open_record(SUCCESSOR, directory, token), own, token, attempt, BatchMachine())
        return True
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda number, frame: os.kill(child, number))
    status = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.wait()
    after_successor_exit(host, record, has_crashed=status is None or status.si_status != 0)
    return True
