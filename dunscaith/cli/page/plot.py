"""Plots a sweep's results against each of its axes, as SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape

from pydantic import JsonValue

from dunscaith.cli.text import clip
from dunscaith.query.results import Table, number

MOST_RESULTS = 4
MOST_LABELS = 6
# The frame, in a picture of 320 by 190.
LEFT, RIGHT, TOP, BOTTOM = 56, 312, 22, 152
MARGIN = 14

Row = Mapping[str, JsonValue]


def plots(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    """Yield a plot against each axis, for each of the first few numeric results."""
    measured = [key for key in table.results if any(number(row[key]) is not None for row in rows)]
    for result in measured[:MOST_RESULTS]:
        for axis in table.axes:
            pairs = ((str(row[axis]), number(row[result])) for row in rows)
            yield _plot(axis, result, [(x, y) for x, y in pairs if y is not None])


def _plot(axis: str, result: str, points: Sequence[tuple[str, float]]) -> str:
    across = _places(list(dict.fromkeys(x for x, _ in points)))
    low, high = min(y for _, y in points), max(y for _, y in points)
    up = _scale(low, high, BOTTOM - MARGIN, TOP + MARGIN)
    parts = [f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}"/>', _label(LEFT, 12, "start", result, 40)]
    parts.append(_label((LEFT + RIGHT) / 2, 184, "middle", axis, 40))
    parts += [_label(LEFT - 4, up(y) + 4, "end", f"{y:.4g}") for y in {low, high}]
    last = -math.inf
    for text, x in sorted(across.items(), key=lambda item: item[1]):
        if x - last >= (RIGHT - LEFT) / MOST_LABELS:
            parts.append(_label(last := x, 166, "middle", text))
    parts += [f'<circle cx="{across[x]:.1f}" cy="{up(y):.1f}" r="3"/>' for x, y in points]
    title = escape(clip(f"{result} against {axis}", 80))
    return f'<svg viewBox="0 0 320 190" role="img"><title>{title}</title>{"".join(parts)}</svg>'


def _places(texts: Sequence[str]) -> dict[str, float]:
    """Return the x coordinate of each value of an axis.

    Numbers are placed by size, on a log scale if they span a factor of 50. Other values are spaced
    evenly.
    """
    amounts = [each for each in map(number, texts) if each is not None]
    if len(amounts) < len(texts):
        amounts = [*map(float, range(len(texts)))]
    elif min(amounts) > 0 and max(amounts) >= 50 * min(amounts):
        amounts = [*map(math.log, amounts)]
    place = _scale(min(amounts), max(amounts), LEFT + MARGIN, RIGHT - 2 * MARGIN)
    return dict(zip(texts, map(place, amounts), strict=True))


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    """Return the linear map from `low`..`high` to `start`..`end`."""
    span = high / 2 - low / 2  # halves, whose difference cannot overflow
    return lambda value: start + (end - start) * ((value / 2 - low / 2) / span if span else 0.5)


def _label(x: float, y: float, anchor: str, text: str, columns: int = 9) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(clip(text, columns))}</text>'
    )
