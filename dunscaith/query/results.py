"""Tabulates the parameters and results of a sweep's members, or of one job."""

import math
from collections.abc import Sequence

from pydantic import JsonValue

from dunscaith.engine.describe import JobStatus
from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.query.sweep import MemberStatus, SweepStatus
from dunscaith.records.result import flatten
from dunscaith.spec.spelling import closest

OWN_COLUMNS = ("index", "id", "state", "cause", "error")


@frozen
class Table:
    """A table of members. A column whose name is taken gets the prefix `params.` or `result.`."""

    members: Sequence[MemberStatus]
    # Each column's name, and its key among the parameters or in the flattened result.
    axes: dict[str, str]
    results: dict[str, str]

    @property
    def columns(self) -> list[str]:
        return ["index", "id", *self.axes, "state", "cause", *self.results, "error"]

    def row(self, member: MemberStatus) -> dict[str, JsonValue]:
        flat = flatten(member.result or {})
        return {
            "index": member.index,
            "id": member.id,
            **{name: member.params.get(key) for name, key in self.axes.items()},
            "state": member.state,
            "cause": member.cause,
            **{name: flat.get(key) for name, key in self.results.items()},
            "error": member.result_error,
        }


def members_of(status: JobStatus) -> Sequence[MemberStatus]:
    """Return a sweep's members, or a single job in the form of one member."""
    if isinstance(status, SweepStatus):
        return status.jobs
    same = {
        name: getattr(status, name) for name in ("id", "state", "cause", "result", "result_error")
    }
    return [MemberStatus(index=status.index or 0, params=status.params or {}, **same)]


def tabulate(members: Sequence[MemberStatus]) -> Table:
    taken = set(OWN_COLUMNS)

    def named(keys: dict[str, None], prefix: str) -> dict[str, str]:
        names = {(prefix + key if key in taken else key): key for key in keys}
        taken.update(names)
        return names

    axes = named(dict.fromkeys(key for each in members for key in each.params), "params.")
    keys = dict.fromkeys(key for each in members for key in flatten(each.result or {}))
    return Table(members, axes, named(keys, "result."))


def in_order(members: Sequence[MemberStatus], key: str) -> list[MemberStatus]:
    """Sort members by a column, descending if `key` starts with a minus. Numbers precede text."""
    table = tabulate(members)
    is_reversed = key.startswith("-") and key not in table.columns
    if (column := key[1:] if is_reversed else key) not in table.columns:
        meant = closest(column, table.columns)
        remedy = (
            f'did you mean "{meant}"?' if meant else f"there are {', '.join(table.columns[:20])}"
        )
        raise BadInputError(f'there is no column "{column}" to sort by; {remedy}')
    numbers, texts, rest = [], [], []
    for member in members:
        if (amount := number(value := table.row(member)[column])) is not None:
            numbers.append((amount, member))
        elif value is None or value == "":
            rest.append(member)
        else:
            texts.append((str(value), member))
    numbers.sort(key=lambda pair: pair[0], reverse=is_reversed)
    texts.sort(key=lambda pair: pair[0], reverse=is_reversed)
    return [*(member for _, member in (*numbers, *texts)), *rest]


def number(value: JsonValue) -> float | None:
    """Return a value as a finite number, or None. Text is parsed, since parameters are text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return amount if math.isfinite(amount := float(value)) else None
    except (ValueError, OverflowError):
        return None
