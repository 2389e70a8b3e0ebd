"""The members of a sweep, or one job, as a table of parameters and results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from dunscaith.engine.describe import JobStatus
from dunscaith.errors import BadInputError
from dunscaith.query.sweep import MemberStatus, SweepStatus
from dunscaith.records.result import flatten
from dunscaith.spec.spelling import closest

OWN_COLUMNS = ("index", "id", "state", "cause", "error")


@dataclass(frozen=True)
class Table:
    """A parameter or a result whose name is taken has `params.` or `result.` before it."""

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
    if isinstance(status, SweepStatus):
        return status.jobs
    same = {
        name: getattr(status, name) for name in ("id", "state", "cause", "result", "result_error")
    }
    return [MemberStatus(index=status.index or 0, params=status.params or {}, **same)]


def tabulate(members: Sequence[MemberStatus]) -> Table:
    taken = set(OWN_COLUMNS)

    def named(keys: dict[str, None], prefix: str) -> dict[str, str]:
        names = {f"{prefix * (key in taken)}{key}": key for key in keys}
        taken.update(names)
        return names

    axes = named(dict.fromkeys(key for each in members for key in each.params), "params.")
    keys = dict.fromkeys(key for each in members for key in flatten(each.result or {}))
    return Table(members, axes, named(keys, "result."))


def in_order(members: Sequence[MemberStatus], key: str) -> list[MemberStatus]:
    """Lowest first, or highest if the key starts with a minus. Numbers come before text."""
    table = tabulate(members)
    is_reversed = key.startswith("-") and key not in table.columns
    if (column := key[is_reversed:]) not in table.columns:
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
    """Parameters are text, so text that reads as a number counts as one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return amount if math.isfinite(amount := float(value)) else None
    except (ValueError, OverflowError):
        return None
