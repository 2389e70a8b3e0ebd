"""Parses and formats durations in Go's syntax, such as 90m or 36h30m."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from dunscaith.spec.model import matching

_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_UNITS = "|".join(_NANOSECONDS)
_OVERFLOW = 2**63
_TERM = re.compile(r"(?=.)([0-9]*)\.?([0-9]*)([^0-9.]*)", re.DOTALL)
_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-9]{2}):([0-9]{2})")
_DAYS = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,4})?) ?(d|days?|w|weeks?)([0-9].{1,20})?")

_REMEDY = 'write a duration such as "90m" or "12h"'
_MALFORMED = f"{_REMEDY} (the units are h, m, s, ms, us and ns, with no spaces)"
_NEGATIVE = f"{_REMEDY}, which is not negative"
_TOO_LONG = "write a duration shorter than 2562047h"


def parse_nanoseconds(text: str) -> int:
    """Parse a duration as Go's time.ParseDuration does. Raise ValueError where Go would fail."""
    sign = -1 if text.startswith("-") else 1
    terms = text[1:] if text.startswith(("-", "+")) else text
    if terms == "0":
        return 0
    if not terms:
        raise ValueError(_MALFORMED)
    total = sign * sum(_term(*match.groups()) for match in _TERM.finditer(terms))
    if not -_OVERFLOW <= total < _OVERFLOW:
        raise ValueError(_TOO_LONG)
    return total


def _term(whole: str, fraction: str, unit: str) -> int:
    if not (whole or fraction) or unit not in _NANOSECONDS:
        raise ValueError(_MALFORMED)
    digits = whole.lstrip("0") or "0"
    if len(digits) > len(str(_OVERFLOW)):
        raise ValueError(_TOO_LONG)
    return int(digits) * _NANOSECONDS[unit] + _fraction(fraction, _NANOSECONDS[unit])


def _fraction(digits: str, unit: int) -> int:
    """Convert the digits after the point as Go does: drop any that overflow, and scale a float."""
    value, scale = 0, 1.0
    for digit in digits:
        longer = value * 10 + int(digit)
        if longer > _OVERFLOW:
            break
        value, scale = longer, scale * 10
    return int(value * (unit / scale))


def parse_duration(text: str) -> timedelta:
    """Parse a duration, rounding up to a microsecond so that a short limit never becomes none."""
    try:
        nanoseconds = parse_nanoseconds(text)
    except ValueError as error:
        raise ValueError(_suggest_spelling(text) or str(error)) from None
    if nanoseconds < 0:
        raise ValueError(_NEGATIVE)
    return timedelta(microseconds=min(-(-nanoseconds // 1000), _OVERFLOW // 1000))


def _suggest_spelling(text: str) -> str | None:
    """Suggest the Go spelling of a time that is written as in Slurm, or in days or weeks."""
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        meant = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return f'write "{format_duration(meant)}" (a clock time is not a duration)'
    if long := _DAYS.fullmatch(text):
        meant = timedelta(days=float(long[1]) * (7 if long[2].startswith("w") else 1))
        meant += parse_duration(long[3] or "0")
        return f'write "{format_duration(meant)}" (the largest unit is h)'
    return None


def format_duration(duration: timedelta) -> str:
    rest = abs(duration) // timedelta(microseconds=1) * 1000
    text = "-" if duration < timedelta(0) else ""
    for unit in ("h", "m", "s", "ms", "us"):
        count, rest = divmod(rest, _NANOSECONDS[unit])
        if count:
            text += f"{count}{unit}"
    return text or "0s"


def _duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        value = format_duration(value)
    if isinstance(value, str):
        return parse_duration(value)
    if type(value) in (int, float):
        raise ValueError(f"{_REMEDY} (a bare number would be nanoseconds)")
    raise ValueError(_REMEDY)


Duration = Annotated[
    timedelta,
    PlainValidator(_duration),
    PlainSerializer(format_duration, when_used="json"),
    matching(rf"[-+]?0|-(0*\.?0*({_UNITS}))+|\+?(([0-9]+\.?[0-9]*|\.[0-9]+)({_UNITS}))+"),
]


def span(seconds: float) -> str:
    """Format a duration in its two largest units, such as 3h05m."""
    minutes, second = divmod(round(max(seconds, 0)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hours}h{minute:02}m"
    return f"{minutes}m{second:02}s" if minutes else f"{second}s"
