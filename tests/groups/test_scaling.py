"""Waiting requests to a count."""

from datetime import timedelta

import pytest

from dunscaith.groups.service.record import Bounds
from dunscaith.groups.service.scaling import next_count, waiting_requests

LONG, SHORT = timedelta(minutes=5), timedelta(minutes=4)


@pytest.mark.parametrize(
    ("least", "wanted", "waiting", "steady", "idle", "count"),
    [
        pytest.param(1, 1, [40], LONG, SHORT, 2, id="up by one"),
        pytest.param(1, 3, [9, 9, 9], LONG, SHORT, 3, id="never past max"),
        pytest.param(1, 1, [9], SHORT, SHORT, 1, id="not in the cool-down"),
        pytest.param(1, 2, [9, None], LONG, SHORT, 2, id="not while one is starting"),
        pytest.param(1, 2, [None, None], LONG, LONG, 2, id="not with no metric"),
        pytest.param(1, 3, [0, 0, 0], LONG, LONG, 2, id="down by one"),
        pytest.param(1, 2, [0, 0], LONG, SHORT, 2, id="not in a lull"),
        pytest.param(2, 2, [0, 0], LONG, LONG, 2, id="never below min"),
        pytest.param(0, 1, [0], LONG, LONG, 1, id="never to zero"),
    ],
)
def test_the_next_count(least, wanted, waiting, steady, idle, count):
    bounds = Bounds(name="chat", min=least, max=3, cool_down=LONG)
    assert next_count(bounds, wanted, waiting, steady, idle) == count


@pytest.mark.parametrize(
    ("text", "waiting"),
    [
        ("vllm:num_requests_waiting 2\n", 2),
        ('vllm:num_requests_waiting{m="a b"} 1.0\nvllm:num_requests_waiting{m="} 9"} 3.0', 4),
        ("# HELP vllm:num_requests_waiting 5\nvllm:num_requests_waiting_by_reason 1", None),
        ("vllm:num_requests_waiting NaN", None),
        ("<html>", None),
    ],
)
def test_the_metric(text, waiting):
    assert waiting_requests(text) == waiting
