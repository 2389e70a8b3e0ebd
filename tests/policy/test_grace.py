"""The default grace fits the limit, and grows after a save that was cut short."""

from datetime import timedelta

import pytest

from dunscaith.policy.grace import default_grace

CASES = {
    "a short limit": (2, 0, 0.5),
    "the limit in the template": (10, 0, 2.5),
    "a long limit": (1440, 0, 10),
    "no limit": (0, 0, 10),
    "after a save that was cut short": (1440, 10, 20),
    "a shorter slot after that": (20, 10, 15),
    "a longer slot after a short one": (1440, 1, 10),
}


@pytest.mark.parametrize(("limit", "too_short", "grace"), CASES.values(), ids=CASES)
def test_the_default_in_minutes(limit, too_short, grace):
    minute = timedelta(minutes=1)
    assert default_grace(limit * minute, too_short * minute) == grace * minute
