"""A pass from cron makes a watcher, for the cluster of its own host alone."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from dunscaith.adapter import Adapter, adapter_names
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result
from dunscaith.engine.whole_root import newest
from dunscaith.errors import DunscaithError, OtherClusterError, SchedulerError


def count_as_watcher(host: Host, results: Sequence[Result]) -> None:
    root = host.root
    ours = (each for each in results if not isinstance(each.error, OtherClusterError))
    tried = [(each.context.job.cluster, each.error) for each in ours if each.context]
    reached = {cluster for cluster, error in tried if not isinstance(error, SchedulerError)}
    blind = {cluster for cluster, _ in tried} - reached
    own = {_own_cluster(host, host.adapter(name)) for name in adapter_names()} - blind
    with suppress(OSError):  # a job that needed the root to be written has said so
        root.make_directory(root.paths.watchers)
        for cluster in filter(None, own):
            root.disk.touch(root.paths.watcher(cluster))


def keep_connection(host: Host, adapter: Adapter) -> None:
    """For the passes of a cron whose PATH has no scheduler, until there is a job to go by."""
    with suppress(SchedulerError):
        connection = adapter.locate(os.environ, adapter.namespace.settings(), "commands")
        host.root.disk.write(
            host.root.paths.cron_connection, json.dumps(connection).encode(), 0o600
        )


def _own_cluster(host: Host, adapter: Adapter) -> str | None:
    """The scheduler is asked only until it has once confirmed what this host's files say."""
    for environ in _environments(host):
        with suppress(DunscaithError):
            connection = adapter.locate(environ, adapter.namespace.settings(), "commands")
            scheduler = adapter.connect(connection, None, os.geteuid())
            name = scheduler.configured_cluster()
            is_confirmed = name and host.root.disk.modified(host.root.paths.watcher(name))
            return name if is_confirmed else scheduler.survey().cluster
    return None


def _environments(host: Host) -> Iterator[Mapping[str, str]]:
    yield os.environ
    with suppress(OSError, ValueError):
        yield dict(json.loads(host.root.disk.read(host.root.paths.cron_connection) or b""))
    with suppress(OSError, DunscaithError):
        yield from (each.read_private(each.paths.connection) for each in newest(host.root))
