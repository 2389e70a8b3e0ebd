"""Prints users' text as text: no control character in it reaches a terminal."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime

import click


def safe(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs())


def show(*lines: str) -> None:
    _print(lines, err=False)


def tell(*lines: str) -> None:
    _print(lines, err=True)


def _print(lines: Iterable[str], err: bool) -> None:
    text = "".join(f"{safe(line).rstrip()}\n" for line in lines)
    click.echo(text.encode(errors="backslashreplace"), nl=False, err=err)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) for row in cells]


def clip(text: str, width: int) -> str:
    text = safe(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def span(seconds: float) -> str:
    """To two places, such as 3h05m."""
    minutes, second = divmod(round(max(seconds, 0)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hours}h{minute:02}m"
    return f"{minutes}m{second:02}s" if minutes else f"{second}s"


def clock(moment: datetime) -> str:
    return f"{moment.astimezone():%F %T}"
