"""What the engine needs from the host that it runs on."""

import os
import sys
import time
from collections.abc import Hashable

from dunscaith.adapter import Adapter, Connection, Scheduler, find_adapter
from dunscaith.records.events import Author
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.site_rules import Bar


class Host:
    def __init__(self, root: Root) -> None:
        self.root = root
        self._schedulers: dict[Hashable, Scheduler] = {}
        # By job, so that the scheduler stays within reach while the root is not.
        self._ways: dict[str, Scheduler] = {}
        # By job, the last answer to whether this host may submit it.
        self.bars: dict[str, Bar | None] = {}
        # The job for which this process has ended the scheduler's job that it runs in.
        self.gave_way_to: str | None = None

    def adapter(self, name: str) -> Adapter:
        return find_adapter(name)

    def scheduler(self, record: Record) -> Scheduler:
        """Reached as it was at submit. Nobody but the owner runs what a record names."""
        if record.id not in self._ways:
            if self.root.is_mine:
                connection: Connection = record.read_private(record.paths.connection)
            else:
                adapter = self.adapter(record.job.adapter)
                connection = adapter.locate(os.environ, adapter.namespace.settings(), "commands")
            self._ways[record.id] = self._connect(record, connection)
        return self._ways[record.id]

    def known_format(self, python: str) -> int:
        """The highest that the dunscaith of this Python knows. The first release cannot say."""
        if python == sys.executable:
            return self.root.known_format
        import subprocess  # here, since every command imports this module

        argv = (python, "-P", "-m", "dunscaith.runtime", "format")
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return 1 if answer.returncode else int(answer.stdout)

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def has_died(self, author: Author) -> bool:
        """Whether the writer of an event is known to be gone. It only ever shortens a wait."""
        return author.host == self.root.author.host and not os.path.exists(f"/proc/{author.pid}")

    def _connect(self, record: Record, connection: Connection) -> Scheduler:
        job = record.job
        key = (job.adapter, job.cluster, *connection.items())
        if key not in self._schedulers:
            adapter = self.adapter(job.adapter)
            self._schedulers[key] = adapter.connect(connection, job.cluster, self.root.owner)
        return self._schedulers[key]
