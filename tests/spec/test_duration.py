"""Durations mean what they do to Go's time.ParseDuration."""

from datetime import timedelta

import pytest

from dunscaith.spec.duration import parse_duration, parse_nanoseconds

SECOND = 10**9
HOUR = 3600 * SECOND

NANOSECONDS = {
    "0": 0,
    "+0": 0,
    "-0": 0,
    "1ns": 1,
    "1us": 1000,
    "1\N{MICRO SIGN}s": 1000,
    "1\N{GREEK SMALL LETTER MU}s": 1000,
    "7ms": 7_000_000,
    "+5s": 5 * SECOND,
    "5.s": 5 * SECOND,
    "005s": 5 * SECOND,
    ".5h": HOUR // 2,
    "1.5h": HOUR * 3 // 2,
    "90m": HOUR * 3 // 2,
    "30m1h": HOUR * 3 // 2,
    "36h30m": HOUR * 73 // 2,
    "1h1h": 2 * HOUR,
    "-1h": -HOUR,
    "0.9ns": 0,
    "0.3333333333333333333h": HOUR // 3,
    "9223372036854775807ns": 2**63 - 1,
    "-9223372036854775808ns": -(2**63),
}
NO_UNIT = ["", "5", "00", "+", "-", "1h30"]
NO_NUMBER = ["h", "\N{MICRO SIGN}s", ".s", "abc1h", "\N{ARABIC-INDIC DIGIT ONE}h"]
WRONG_UNIT = ["1d", "1w", "1y", "1mm", "1H", "1min"]
WRONG_NUMBER = ["1e3s", "1.2.3s", "1_0s", "--1h", "1h-30m"]
SEPARATED = [" 1h", "1h ", "1 h", "1h 30m", "1h,30m", "1h\n"]
TOO_LONG = ["3000000h", "9223372036854775808ns", "2562047h48m", "9" * 5000 + "s"]


@pytest.mark.parametrize(("text", "nanoseconds"), NANOSECONDS.items())
def test_a_duration(text, nanoseconds):
    assert parse_nanoseconds(text) == nanoseconds


@pytest.mark.parametrize(
    "text",
    NO_UNIT + NO_NUMBER + WRONG_UNIT + WRONG_NUMBER + SEPARATED + TOO_LONG,
    ids=lambda text: text[:24],
)
def test_not_a_duration(text):
    with pytest.raises(ValueError, match="write a duration"):
        parse_nanoseconds(text)


def test_a_short_duration_never_becomes_zero():
    assert parse_duration("1ns") == timedelta(microseconds=1)


def test_a_negative_duration_is_refused():
    with pytest.raises(ValueError, match="not negative"):
        parse_duration("-1ns")
