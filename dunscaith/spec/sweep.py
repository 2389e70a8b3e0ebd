"""The `sweep` extension: the values that a job's members are made from."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Annotated

from pydantic import AfterValidator, StrictBool, WithJsonSchema

from dunscaith.spec.model import NOT_EMPTY, Count, Model, PositiveCount, Text

MOST_MEMBERS = 10_000
MOST_AXES = 1_000
PLACEHOLDER = re.compile(r"\$\{([^${}]+)\}")

Params = Mapping[str, str]


def _name(text: str) -> str:
    if not (text and text.isprintable()) or set(text) & set("${}= "):
        raise ValueError("name the axis with no space, brace, $ or =")
    return text


_Name = Annotated[Text, AfterValidator(_name)]
_Value = Annotated[Text, WithJsonSchema({"type": ["string", "number", "boolean", "null"]})]


class SweepLimits(Model):
    max_running: PositiveCount = 16
    max_failed: Count | None = None
    # None leaves it to the site.
    pack: StrictBool | None = None


class SweepOptions(SweepLimits):
    """A sweep's values. Given both `grid` and `points`, each point is run with the whole grid."""

    grid: Mapping[_Name, Annotated[tuple[_Value, ...], NOT_EMPTY]] = {}
    points: tuple[Mapping[_Name, _Value], ...] = ()

    @property
    def size(self) -> int:
        return len(self._distinct_points()) * prod(map(len, self.grid.values()))

    def members(self) -> Iterator[Params]:
        """Yield each member's values, with the grid's last axis changing fastest."""
        return (
            {**point, **dict(zip(self.grid, values, strict=True))}
            for point in self._distinct_points()
            for values in product(*self.grid.values())
        )

    def _distinct_points(self) -> list[Params]:
        """Return the distinct points, without any axis that the grid overrides."""
        names = [name for each in self.points[:1] for name in each if name not in self.grid]
        rows = dict.fromkeys(tuple(each[name] for name in names) for each in self.points)
        return [dict(zip(names, row, strict=True)) for row in rows] or [{}]
