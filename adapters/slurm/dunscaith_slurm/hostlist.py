"""Slurm's lists of hosts, such as gpu[01-04,07],login."""

import re

_ITEM = re.compile(r"(?:[A-Za-z0-9_.-]|\[[0-9]+(?:[-,][0-9]+)*\])+")
_LIST = re.compile(f"{_ITEM.pattern}(?:,{_ITEM.pattern})*")


def expand(hosts: str) -> tuple[str, ...]:
    """Nothing for a placeholder such as "None assigned" or "(null)"."""
    if hosts == "None" or not _LIST.fullmatch(hosts):
        return ()
    return tuple(name for item in _ITEM.findall(hosts) for name in _names(item))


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
