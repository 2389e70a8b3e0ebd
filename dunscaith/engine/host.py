"""The engine's access to the outside: the record root, the schedulers, the clock and processes.

The simulation replaces this.
"""

import os
import re
import sys
import time
from collections.abc import Hashable
from contextlib import suppress

from dunscaith.adapter import Adapter, Connection, Scheduler, SubmitLimit, find_adapter
from dunscaith.records.events import Author
from dunscaith.records.record import Record
from dunscaith.records.root import Root

# Prints the answer of `-m dunscaith.runtime format` after a prefix that no wrapper's banner has.
ASK_FORMAT = """
import runpy, sys
sys.argv[1:] = ["format"]
print("dunscaith knows format", end=" ")
try:
    runpy.run_module("dunscaith.runtime", run_name="__main__")
except TypeError:  # release 0.1 has no such verb
    print(1)
"""
FORMAT_ANSWER = re.compile(rb"dunscaith knows format ([0-9]{1,9})\r?\n")
FORMAT_TIMEOUT = 60


class Host:
    def __init__(self, root: Root) -> None:
        self.root = root
        self._schedulers: dict[Hashable, Scheduler] = {}
        # By job, so that the scheduler stays within reach while the root is not.
        self._by_job: dict[str, Scheduler] = {}
        # By job, the submit limit that was last found. A job is absent until the scheduler answers.
        self.submit_limits: dict[str, SubmitLimit | None] = {}
        # The job for which this process has cancelled the Slurm job that it runs in.
        self.made_room_for: str | None = None
        # By a pending job's shape, the nodes that it is to exclude, and when they were chosen.
        self.exclusions: dict[str, tuple[float, tuple[str, ...]]] = {}

    def adapter(self, name: str) -> Adapter:
        return find_adapter(name)

    def scheduler(self, record: Record) -> Scheduler:
        """Connect to a job's scheduler with the variables that were stored at submit.

        In another user's root, use this shell's variables, since stored ones choose what is run.
        """
        if record.id not in self._by_job:
            if self.root.is_mine:
                connection: Connection = record.read_private(record.paths.connection)
            else:
                adapter = self.adapter(record.job.adapter)
                connection = adapter.locate(os.environ, adapter.namespace.settings(), "commands")
            self._by_job[record.id] = self._connect(record, connection)
        return self._by_job[record.id]

    def known_format(self, python: str) -> int | None:
        """Ask a job's Python for the highest format that its dunscaith knows.

        Return None if it cannot run dunscaith on this host, as when only the nodes have it.
        """
        if python == sys.executable:
            return self.root.known_format
        import subprocess  # here, since every command imports this module
        import tempfile

        # Unlike a pipe, a file does not keep us waiting for a daemon that a wrapper has started.
        with tempfile.TemporaryFile() as output, suppress(OSError, subprocess.TimeoutExpired):
            argv, null = (python, "-P", "-c", ASK_FORMAT), subprocess.DEVNULL
            subprocess.run(argv, stdin=null, stdout=output, stderr=null, timeout=FORMAT_TIMEOUT)
            output.seek(0)
            if answer := FORMAT_ANSWER.search(output.read()):
                return int(answer[1])
        return None

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def has_died(self, author: Author) -> bool:
        """Tell whether an event's writer is known to be gone. This only ever shortens a wait."""
        return author.host == self.root.author.host and not os.path.exists(f"/proc/{author.pid}")

    def _connect(self, record: Record, connection: Connection) -> Scheduler:
        job = record.job
        key = (job.adapter, job.cluster, *connection.items())
        if key not in self._schedulers:
            adapter = self.adapter(job.adapter)
            self._schedulers[key] = adapter.connect(connection, job.cluster, self.root.owner)
        return self._schedulers[key]
