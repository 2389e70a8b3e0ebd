"""When a save by the clock is due, in a loop whose steps take a second."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest

from dunscaith.hooks import clock


@pytest.fixture
def saves(tmp_path, monkeypatch):
    def run(save_seconds, every=None, **history):
        """Return the seconds between the saves of ten hours."""
        (path := tmp_path / "history.json").write_text(json.dumps(history))
        found, now, times = SimpleNamespace(save_every=every, history=path), 0, []
        monkeypatch.setattr(clock.settings, "read", lambda: found)
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now))
        due = clock.Clock().is_due
        while (now := now + 1) < 36_000:
            if due():
                times.append(now)
                now += save_seconds
        return {later - earlier for earlier, later in pairwise(times)}

    return run


def test_the_interval_follows_the_save_and_the_faults(saves):
    # A save that the hooks cannot see is timed with the step after it.
    assert saves(3, betweenFaults=20_000) == {400}
    assert saves(3, betweenFaults=80_000) == {800}


def test_saves_take_two_percent_however_many_the_faults(saves):
    assert saves(19, betweenFaults=100) == {1000}


def test_a_setting_wins(saves):
    assert saves(3, every=30) == {30}
    assert saves(3, every=0) == set()


def test_outside_a_job_none_is_due():
    assert clock.should_save() is False
