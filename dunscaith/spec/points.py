"""Works out a sweep's points from those of another, for `--after-each` and `resubmit --sweep`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field
from functools import cache, partial
from itertools import product
from math import prod
from typing import NamedTuple

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.spec.reading.layers import GRID, Override, node_of
from dunscaith.spec.reading.mistakes import excerpt
from dunscaith.spec.reading.scalars import resolve
from dunscaith.spec.spelling import suggest
from dunscaith.spec.sweep import MOST_MEMBERS, Params

_Values = tuple[str, ...]
_TOO_MANY = f"that makes more than the limit of {MOST_MEMBERS:,} members; split the sweep"


class Point(NamedTuple):
    params: Params
    # The index of the earlier sweep's member that this one waits for.
    counterpart: int | None = None


@frozen
class AfterEach(Override):
    """The override that makes a job a sweep, with a member for each of another sweep's."""

    sweep: str
    members: Sequence[Params] = field(repr=False)

    @classmethod
    def of(cls, sweep: str, members: Sequence[Params]) -> "AfterEach":
        return cls((*GRID[:-1], "namespace"), node_of(GRID[1], "--after-each"), sweep, members)


def join(earlier: AfterEach, own: Iterable[Params]) -> list[Point]:
    """Combine each earlier member with each own point that agrees with it on their shared axes.

    Raise BadInputError for a point that agrees with none.
    """
    axes = {name for params in earlier.members for name in params}
    spell = cache(partial(_speller, earlier.members))
    by_values, shared = defaultdict[_Values, dict[_Values, Params]](dict), list[str]()
    for point in own:
        shared = [name for name in point if name in axes]
        values = tuple(spell(name)(point[name]) for name in shared)
        by_values[values][tuple(point[name] for name in point if name not in axes)] = point
    points, unmatched = list[Point](), dict(by_values)
    for index, params in enumerate(earlier.members):
        unmatched.pop(values := tuple(params.get(name, "") for name in shared), None)
        # The earlier sweep's axes come first, and its spelling counts.
        points += [
            Point({**params, **each, **params}, index) for each in by_values[values].values()
        ]
        if len(points) > MOST_MEMBERS:
            raise BadInputError(_TOO_MANY)
    for values in unmatched:
        wanted = ", ".join(f"{k}={excerpt(v)}" for k, v in zip(shared, values, strict=True))
        raise BadInputError(
            f"sweep {earlier.sweep} has no member with {wanted}; add one to it first, with "
            "resubmit --sweep"
        )
    return points


def lacking_points(
    members: Sequence[Params], axes: Mapping[str, Sequence[str]]
) -> tuple[list[Params], list[str]]:
    """Cross these values with the members' other axes, and return the points that no member has.

    Also return a warning for each value that the members spell in another way.
    """
    for name in axes.keys() - members[0].keys():
        raise BadInputError(f'the sweep has no axis "{excerpt(name)}"; {suggest(name, members[0])}')
    values, warnings = dict[str, dict[str, None]](), list[str]()
    for name, given in axes.items():
        spelt = dict(zip(given, map(_speller(members, name), given), strict=True))
        values[name] = dict.fromkeys(spelt.values())
        warnings += [
            f"{name}={excerpt(text)} is taken for {excerpt(same)}"
            for text, same in spelt.items()
            if same != text
        ]
    # Each combination of the other axes, with the first member that has it.
    others = dict[_Values, Params]()
    for params in members:
        others.setdefault(tuple(params[name] for name in params if name not in axes), params)
    if len(others) * prod(map(len, values.values())) > MOST_MEMBERS:
        raise BadInputError(_TOO_MANY)
    present = {frozenset(each.items()) for each in members}
    wanted = (
        {**params, **dict(zip(values, row, strict=True))}
        for row in product(*values.values())
        for params in others.values()
    )
    lacking: list[Params] = [each for each in wanted if frozenset(each.items()) not in present]
    if len(members) + len(lacking) > MOST_MEMBERS:
        raise BadInputError(_TOO_MANY)
    return lacking, warnings


def _speller(members: Sequence[Params], name: str) -> Callable[[str], str]:
    """Return a function that spells a value of an axis as the members do, or as it first came."""
    known = dict.fromkeys(each[name] for each in members if name in each)
    spellings = {_meaning(text): text for text in known}
    return lambda text: text if text in known else spellings.setdefault(_meaning(text), text)


def _meaning(text: str) -> Hashable:
    """Return what is equal for two spellings of one number or truth value, as 3e-3 and 0.003."""
    value = resolve(text)
    return (isinstance(value, bool), value) if isinstance(value, int | float) else text
