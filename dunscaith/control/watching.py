"""Records that cron reconciles this host's cluster, so that jobs can rely on it as a watcher."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from dunscaith.adapter import Adapter, adapter_names
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import Result
from dunscaith.engine.reconcile_root import newest
from dunscaith.errors import DunscaithError, OtherClusterError, SchedulerError


def count_as_watcher(host: Host, results: Sequence[Result]) -> None:
    """Mark this host's clusters as watched, except any whose scheduler did not answer."""
    root = host.root
    ours = (each for each in results if not isinstance(each.error, OtherClusterError))
    tried = [(each.context.job.cluster, each.error) for each in ours if each.context]
    reached = {cluster for cluster, error in tried if not isinstance(error, SchedulerError)}
    unreached = {cluster for cluster, _ in tried} - reached
    if unreached and not reached:
        return  # or the local adapter, which always answers, would make cron look sound
    own = {_own_cluster(host, host.adapter(name)) for name in adapter_names()} - unreached
    with suppress(OSError):  # a job that needed the root to be written has said so
        root.make_directory(root.paths.watchers)
        for cluster in filter(None, own):
            root.disk.touch(root.paths.watcher(cluster))


def keep_connection(host: Host, adapter: Adapter) -> None:
    """Save this shell's connection to the scheduler, for a cron whose PATH lacks the commands.

    Cron needs the saved connection only until the root has a job with a connection of its own.
    """
    with suppress(SchedulerError):
        connection = adapter.locate(os.environ, adapter.namespace.settings(), "commands")
        host.root.disk.write(
            host.root.paths.cron_connection, json.dumps(connection).encode(), 0o600
        )


def _own_cluster(host: Host, adapter: Adapter) -> str | None:
    """Return the name of this host's cluster, or None if no scheduler is found.

    The name in this host's configuration is trusted once the scheduler has confirmed it.
    """
    for environ in _environments(host):
        with suppress(DunscaithError):
            connection = adapter.locate(environ, adapter.namespace.settings(), "commands")
            scheduler = adapter.connect(connection, None, os.geteuid())
            name = scheduler.configured_cluster()
            is_confirmed = name and host.root.disk.modified(host.root.paths.watcher(name))
            return name if is_confirmed else scheduler.survey().cluster
    return None


def _environments(host: Host) -> Iterator[Mapping[str, str]]:
    """Yield environments that may lead to the scheduler: ours, the saved one, then the jobs'."""
    yield os.environ
    with suppress(OSError, ValueError):
        yield dict(json.loads(host.root.disk.read(host.root.paths.cron_connection) or b""))
    with suppress(OSError, DunscaithError):
        yield from (each.read_private(each.paths.connection) for each in newest(host.root))
