"""What a batch script runs: python -m dunscaith.runtime ROLE ROOT TOKEN.

With `format` in place of those, it prints the highest format of a job that it knows.
"""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, RecordError
from dunscaith.records.format import FORMAT
from dunscaith.records.root import Root
from dunscaith.runtime.code import read_code
from dunscaith.runtime.follow_up import follow_up
from dunscaith.runtime.launchers import read_commands
from dunscaith.runtime.machine import BatchMachine
from dunscaith.runtime.supervisor import say, supervise

ROLES = {"supervise": "supervisor", "follow-up": "follow-up", "rescue": "shim"}


def main(verb: str, directory: str, token: str) -> bool:
    root = Root(Path(directory), ROLES[verb])
    if not root.exists:
        raise DunscaithError(f"launch-failed: this node cannot see the record root {directory}")
    host, record = Host(root.open_to_act()), root.record(token.partition("-")[0])
    try:
        job = record.job
    except RecordError as error:
        if verb == "supervise" or root.disk.modified(record.paths.job) is None:
            raise
        say(str(error))  # no later try could read it either
        return True
    allocation = host.adapter(job.adapter).allocation(os.environ, job.cluster)
    if verb == "supervise":
        read_code()
        words = os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1]
        return supervise(host, record, allocation, token, read_commands(words), BatchMachine())
    # A shim that has lost its supervisor has to cancel the very job that it runs in.
    own = allocation.handle if verb == "follow-up" else None
    if own:  # it may cancel itself to make room, and has then still to submit
        signal.signal(signal.SIGTERM, lambda number, frame: None)
    say(follow_up(host, record, Caller(own=own, on_compute=True)))
    return True


if __name__ == "__main__":
    if sys.argv[1:] == ["format"]:
        print(FORMAT)
        sys.exit()
    atexit.register(gc.freeze)  # a last collection would only keep the nodes longer
    try:
        sys.exit(not main(*sys.argv[1:]))
    except (DunscaithError, OSError) as error:
        say(str(error))
        # The scheduler would take a shim's failure for its task's, and end the others.
        sys.exit(sys.argv[1] != "rescue")
