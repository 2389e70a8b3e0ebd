"""The warning of the time limit is timed by a limit that the scheduler has just confirmed."""

from datetime import timedelta
from itertools import pairwise

import pytest

from dunscaith.supervisor.attempt.time_warning import TimeWarning


class FakePoller:
    deadline, asked_at, answered_at = 1120, 0, 0

    def ask_scheduler(self):
        self.asked_at = self.now


def warned_at(times, answer):
    """Return the time of the warning. `answer` maps a query's time to a limit and a latency."""
    poller = FakePoller()
    warning = TimeWarning(timedelta(seconds=40), poller, began=1000)
    for poller.now in times:
        limit, seconds = answer(poller.asked_at)
        if poller.answered_at < poller.asked_at <= poller.now - seconds:
            poller.deadline, poller.answered_at = limit, poller.now
        if warning.has_come(poller.now):
            return poller.now
    return None


def test_it_comes_a_grace_before_the_limit():
    assert warned_at(range(1000, 1200), lambda at: (1120, 1)) == 1080


@pytest.mark.parametrize("suspended_at", [1010, 1080])
def test_it_follows_the_limit_of_a_job_that_was_suspended(suspended_at):
    times = [*range(1000, suspended_at), *range(suspended_at + 100, 1300)]
    moved = warned_at(times, lambda at: (1220 if at > suspended_at else 1120, 1))
    assert moved in (1180, 1181)


def test_a_scheduler_that_does_not_answer_takes_a_quarter_of_the_grace():
    assert warned_at(range(1000, 1200), lambda at: (1120, 999)) == 1090


def test_after_the_notice_it_asks_more_often_as_the_limit_nears():
    poller, asked = FakePoller(), set()
    poller.deadline = 1640
    warning = TimeWarning(timedelta(seconds=40), poller, began=1000)
    for poller.now in range(1000, 1600):
        warning.poll_deadline(poller.now)
        poller.answered_at = poller.asked_at
        asked.add(poller.asked_at)
    gaps = [later - earlier for earlier, later in pairwise(sorted(asked))]
    assert gaps == sorted(gaps, reverse=True)
    assert (gaps[0], gaps[-1]) == (61, 16)


def test_a_limit_that_is_shortened_to_within_the_grace_warns_at_once():
    poller = FakePoller()
    warning = TimeWarning(timedelta(seconds=40), poller, began=1000)
    poller.deadline, poller.answered_at = 1030, 1010
    assert warning.has_come(1010)
