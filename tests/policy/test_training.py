"""Lost steps, progress and the time to save, from the hooks' counts."""

from datetime import UTC, datetime, timedelta

import pytest

from dunscaith.policy.evidence import TaskReport
from dunscaith.policy.grace import default_grace
from dunscaith.policy.training import Counts, Run, Training, has_advanced, lost_steps, time_to_save

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


def training(first, last, saved=None, name="a", **more):
    given = {"id": f"{name}{first}", "rank": 0, "phase": "step", "active_at": NOON} | more
    return Training(name=name, first=first, last=last, saved=saved, **given)


def counts(*trainings):
    return Counts(trainings=trainings)


def over(*trainings):
    return Run(counts(*trainings), is_over=True, has_succeeded=False)


def running(*trainings):
    return Run(counts(*trainings), is_over=False, has_succeeded=False)


def succeeded(*trainings):
    return Run(counts(*trainings), is_over=True, has_succeeded=True)


LOSSES = {
    "none while it runs": ([running(training(0, 26, 20))], [[0]]),
    "those after the save": ([over(training(0, 26, 20)), running()], [[6], []]),
    "all, with no save": ([over(training(10, 26))], [[16]]),
    "the resume shows a save that was not seen": (
        [over(training(0, 26)), running(training(25, 30))],
        [[1], [0]],
    ),
    "a start over loses every earlier attempt": (
        [over(training(0, 9, 9)), over(training(9, 20, 20)), running(training(0, 3))],
        [[9], [11], [0]],
    ),
    "one that was refused loses only its own": (
        [
            over(training(0, 26, 20)),
            over(training(0, 5, refused=True)),
            succeeded(training(20, 40)),
        ],
        [[6], [5], [0]],
    ),
    "a success is kept when the job runs again": (
        [succeeded(training(0, 40)), running(training(0, 3))],
        [[0], [0]],
    ),
    "a finished training that is skipped is kept": (
        [
            over(training(0, 8, finished=True), training(0, 5, 4, "b")),
            running(training(4, 6, name="b")),
        ],
        [[0, 1], [0]],
    ),
    "two of one name go by their order": (
        [
            over(training(0, 8, 8, finished=True), training(0, 5, 3)),
            running(training(8, 8, finished=True), training(3, 4)),
        ],
        [[0, 2], [0, 0]],
    ),
}


@pytest.mark.parametrize(("runs", "lost"), LOSSES.values(), ids=LOSSES)
def test_lost_steps(runs, lost):
    assert lost_steps(runs) == lost


@pytest.mark.parametrize(
    ("recent", "expected"),
    [
        (training(20, 29), False),
        (training(0, 26, 20), False),
        (training(20, 31, 30), True),
        (training(25, 26), True),
        (training(0, 3, name="b", finished=True), True),
    ],
)
def test_only_a_new_saved_step_is_progress(recent, expected):
    assert has_advanced([counts(training(0, 26, 20))], [counts(recent)]) == expected


def test_the_lowest_rank_leads_and_a_survivor_adds_the_last_steps():
    first = counts(training(0, 20, 20, timed_steps=19, step_seconds=19))
    other = counts(training(0, 26, id="other", rank=8, timed_steps=25, step_seconds=25))
    assert other.merged(first) == first.merged(other) == first
    last = first.continued(other).latest
    assert (last.last, last.saved, last.seconds_per_step) == (26, 20, 1)


def test_damaged_counts_do_not_void_a_report():
    report = {"task": 0, "node": "n1", "outcome": "exited-zero", "counts": {"trainings": [7]}}
    assert TaskReport.model_validate(report).counts is None


def test_the_finish_allows_for_evaluations_and_saves():
    times = {"first_at": NOON, "last_at": NOON + timedelta(seconds=100), "step_seconds": 50}
    halfway = training(0, 51, total=101, timed_steps=50, **times)
    assert halfway.estimated_finish == NOON + timedelta(seconds=200)


def test_the_warning_allows_for_slow_steps_and_saves_but_leaves_time_to_train():
    slow = time_to_save(
        [counts(training(0, 3, timed_steps=2, step_seconds=240, longest={"save": 480}))]
    )
    assert default_grace(timedelta(hours=24), measured=slow) == timedelta(minutes=30)
    assert default_grace(timedelta(minutes=20), measured=slow) == timedelta(minutes=15)
    assert default_grace(timedelta(hours=24), measured=slow / 9) == timedelta(minutes=10)
