"""Caches dated findings about a cluster. Every finding can be learnt again if it is lost."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from pydantic import AwareDatetime

from dunscaith.policy.fact import Fact
from dunscaith.records.root import Root


class Topic(StrEnum):
    # The size at which a follow-up job starts, for one shape of job.
    FOLLOW_UP = "follow-up"
    # The smallest size at which a probe has seen a follow-up job start, for one partition.
    LEAST_FOLLOW_UP = "least-follow-up"
    # Whether a compute node may submit, and whether a job may be requeued.
    SUBMIT = "submit"
    REQUEUE = "requeue"
    # Whether the nodes can start a task, for one partition and Python.
    LAUNCH = "launch"
    # Whether the nodes can send each other UDP, for one partition.
    UDP = "udp"
    # Whether the scheduler's signals go to every process of a task, and not to its shim alone.
    SIGNALS = "signals"

    @property
    def lifetime(self) -> timedelta:
        """How long a finding is trusted. What only a running job can find out is kept longer."""
        return timedelta(days=1 if self in (Topic.FOLLOW_UP, Topic.REQUEUE) else 30)


class Finding(Fact):
    topic: Topic
    about: str = ""
    at: AwareDatetime = datetime.fromtimestamp(0, UTC)
    # What is wrong, if anything. For a follow-up, why it cannot be smaller.
    trouble: str = ""
    size: int = 0
    whole_nodes: bool = False

    @property
    def dated(self) -> str:
        return f"{self.trouble}, as found on {self.at:%F}"


def recall(root: Root, cluster: str, topic: Topic, about: str = "") -> Finding | None:
    return _current(root, cluster).get((topic, about))


def remember(root: Root, cluster: str, finding: Finding) -> None:
    """Cache a finding. A finding that has not changed is rewritten at most once a day."""
    known, now, key = _current(root, cluster), root.now(), (finding.topic, finding.about)
    old = known.get(key)
    if (
        old
        and now - old.at < timedelta(days=1)
        and old == finding.model_copy(update={"at": old.at})
    ):
        return
    known[key] = finding.model_copy(update={"at": now})
    lines = "".join(f"{each.model_dump_json(exclude_defaults=True)}\n" for each in known.values())
    with suppress(OSError):
        root.make_directory(root.paths.site(cluster).parent)
        root.disk.write_cache(root.paths.site(cluster), lines.encode())


def remember_signals(root: Root, cluster: str, reach_every_process: bool) -> None:
    trouble = "the scheduler signals every process" if reach_every_process else ""
    remember(root, cluster, Finding(topic=Topic.SIGNALS, trouble=trouble))


def _current(root: Root, cluster: str) -> dict[tuple[Topic, str], Finding]:
    """Read the findings that have not expired."""
    found, now = {}, root.now()
    for line in root.disk.tail(root.paths.site(cluster), 1 << 20).splitlines():
        with suppress(ValueError):
            finding = Finding.model_validate_json(line)
            if now - finding.at < finding.topic.lifetime:
                found[finding.topic, finding.about] = finding
    return found
