"""A stale connection cuts no job off, and a scheduler that is down is soon given up."""

from types import SimpleNamespace

import pytest

from dunscaith.engine.connections import TIMEOUT, Connections
from dunscaith.errors import DunscaithError, InternalError, SchedulerError


class Site:
    """A host whose jobs have these connections, the oldest first. Each name says how it acts."""

    def __init__(self, connections):
        self.records = [
            SimpleNamespace(id=n, connection=connection)
            for n, connection in enumerate(connections.split())
        ]
        self.asked, self.clock = [], 0

    def monotonic(self):
        return self.clock

    def scheduler(self, record):
        if record.connection == "unreadable":
            raise PermissionError(13, "Permission denied", "connection.json")
        return record.connection

    def question(self, connection):
        self.asked.append(connection)
        self.clock += (TIMEOUT + 1) * connection.startswith("down")
        if connection.startswith("good"):
            return connection
        raise KeyError(connection) if connection == "faulty" else SchedulerError(connection)


ANSWERED = {
    "the newest comes first": ("good-1 good-2", "good-2"),
    "the newest is stale": ("good stale", "stale good"),
    "the newest cannot be read": ("good unreadable", "good"),
    "the newest meets a fault": ("good faulty", "faulty good"),
    "jobs share a stale connection": ("good stale stale", "stale good"),
    "the newest takes long to fail": ("good down", "down good"),
}
UNANSWERED = {
    "all are stale": ("stale-1 stale-2", "stale-2 stale-1", SchedulerError, "stale-2"),
    "the scheduler is down": ("good down-1 down-2", "down-2 down-1", SchedulerError, "down-2"),
    "none can be read": ("unreadable", "", DunscaithError, "connection.json: Permission"),
    "the only one meets a fault": ("faulty", "faulty", InternalError, "a fault"),
}


@pytest.mark.parametrize(("connections", "asked"), ANSWERED.values(), ids=ANSWERED)
def test_the_first_connection_that_works_answers_and_is_kept(connections, asked):
    site, asked = Site(connections), asked.split()
    connections = Connections(site, site.records)
    assert [connections.ask(site.question), connections.ask(site.question)] == [asked[-1]] * 2
    assert site.asked == [*asked, asked[-1]]


@pytest.mark.parametrize(
    ("connections", "asked", "kind", "said"), UNANSWERED.values(), ids=UNANSWERED
)
def test_with_no_answer_the_first_error_is_raised(connections, asked, kind, said):
    site = Site(connections)
    with pytest.raises(kind, match=said):
        Connections(site, site.records).ask(site.question)
    assert site.asked == asked.split()
