"""Slurm's lists of hosts, such as gpu[01-04,07],login."""

import re
from math import prod

_SPAN = "[0-9]{1,20}(?:-[0-9]{1,20})?"
_ITEM = re.compile(rf"(?:[A-Za-z0-9_.-]|\[{_SPAN}(?:,{_SPAN})*\])+")
LIST = re.compile(f"{_ITEM.pattern}(?:,{_ITEM.pattern})*")


def expand(hosts: str) -> tuple[str, ...]:
    """Return the names in a host list, or none for "None assigned", "(null)" and the like."""
    if hosts == "None" or not LIST.fullmatch(hosts):
        return ()
    return tuple(name for item in _ITEM.findall(hosts) for name in _names(item))


def count(hosts: str) -> int:
    """Count the names in a host list without expanding it. An empty range counts as one."""
    brackets = (re.findall(r"\[(.*?)\]", item) for item in _ITEM.findall(hosts))
    return sum(prod(sum(map(_length, each.split(","))) for each in ranges) for ranges in brackets)


def _length(span: str) -> int:
    first, _, last = span.partition("-")
    return max(int(last or first) - int(first) + 1, 1)


def _names(item: str) -> list[str]:
    head, bracket, rest = item.partition("[")
    if not bracket:
        return [item]
    ranges, _, tail = rest.partition("]")
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [f"{n:0{len(first)}}" for n in range(int(first), int(last or first) + 1)]
    return [head + number + end for number in numbers for end in _names(tail)]
