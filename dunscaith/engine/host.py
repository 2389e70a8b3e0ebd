"""What the engine needs from the host that it runs on."""

import os
import time
from collections.abc import Hashable

from dunscaith.adapter import Adapter, Scheduler, find_adapter
from dunscaith.records.events import Author
from dunscaith.records.record import Record
from dunscaith.records.root import Root


class Host:
    def __init__(self, root: Root) -> None:
        self.root = root
        self._schedulers: dict[Hashable, Scheduler] = {}

    def adapter(self, name: str) -> Adapter:
        return find_adapter(name)

    def scheduler(self, record: Record) -> Scheduler:
        """Reached as it was at submit. Nobody but the owner runs what a record names."""
        job, adapter = record.job, self.adapter(record.job.adapter)
        if self.root.is_mine:
            connection = record.read_private(record.paths.connection)
        else:
            connection = dict(adapter.locate(os.environ, adapter.namespace.settings(), "commands"))
        key = (job.adapter, job.cluster, *connection.items())
        if key not in self._schedulers:
            self._schedulers[key] = adapter.connect(connection, job.cluster, self.root.owner)
        return self._schedulers[key]

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def has_died(self, author: Author) -> bool:
        """Whether the writer of an event is known to be gone. It only ever shortens a wait."""
        return author.host == self.root.author.host and not os.path.exists(f"/proc/{author.pid}")
