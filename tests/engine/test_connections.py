"""A stale way to the scheduler blinds no job, and a scheduler that is down is soon given up."""

from types import SimpleNamespace

import pytest

from dunscaith.engine.connections import PATIENCE, Ways
from dunscaith.errors import DunscaithError, InternalError, SchedulerError


class Site:
    """A host whose jobs have these ways, the oldest first. A way's name says how it behaves."""

    def __init__(self, ways):
        self.records = [SimpleNamespace(id=n, way=way) for n, way in enumerate(ways.split())]
        self.asked, self.clock = [], 0

    def monotonic(self):
        return self.clock

    def scheduler(self, record):
        if record.way == "unreadable":
            raise PermissionError(13, "Permission denied", "connection.json")
        return record.way

    def question(self, way):
        self.asked.append(way)
        self.clock += (PATIENCE + 1) * way.startswith("down")
        if way.startswith("good"):
            return way
        raise KeyError(way) if way == "faulty" else SchedulerError(way)


ANSWERED = {
    "the newest comes first": ("good-1 good-2", "good-2"),
    "the newest is stale": ("good stale", "stale good"),
    "the newest cannot be read": ("good unreadable", "good"),
    "the newest meets a fault": ("good faulty", "faulty good"),
    "jobs share a stale way": ("good stale stale", "stale good"),
    "the newest takes long to fail": ("good down", "down good"),
}
UNANSWERED = {
    "all are stale": ("stale-1 stale-2", "stale-2 stale-1", SchedulerError, "stale-2"),
    "the scheduler is down": ("good down-1 down-2", "down-2 down-1", SchedulerError, "down-2"),
    "none can be read": ("unreadable", "", DunscaithError, "connection.json: Permission"),
    "the only one meets a fault": ("faulty", "faulty", InternalError, "a fault"),
}


@pytest.mark.parametrize(("ways", "asked"), ANSWERED.values(), ids=ANSWERED)
def test_the_first_way_that_works_answers_and_is_kept(ways, asked):
    site, asked = Site(ways), asked.split()
    ways = Ways(site, site.records)
    assert [ways.ask(site.question), ways.ask(site.question)] == [asked[-1]] * 2
    assert site.asked == [*asked, asked[-1]]


@pytest.mark.parametrize(("ways", "asked", "kind", "said"), UNANSWERED.values(), ids=UNANSWERED)
def test_with_no_answer_the_first_error_is_raised(ways, asked, kind, said):
    site = Site(ways)
    with pytest.raises(kind, match=said):
        Ways(site, site.records).ask(site.question)
    assert site.asked == asked.split()
