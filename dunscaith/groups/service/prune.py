"""Removes the records of services that are down."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from dunscaith.errors import RecordError
from dunscaith.groups.service.record import services
from dunscaith.records.root import Root


def prune_services(root: Root, age: timedelta, dry_run: bool) -> Iterator[str]:
    """One that still has a replica's record stays, since a pass may need it for that job."""
    for service in services(root):
        with suppress(RecordError, OSError):
            old = service.is_cleared and root.now() - service.count().at >= age
            if old and (dry_run or not service.replicas()):
                if not dry_run:
                    root.disk.remove(service.paths.service)
                    root.disk.remove_tree(service.paths.directory)
                yield service.id
