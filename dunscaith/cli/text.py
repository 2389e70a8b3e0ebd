"""Formats and prints text, so that no control character in a user's text reaches a terminal."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache
from unicodedata import combining, east_asian_width

import click

WIDTH = 80


def safe(text: str) -> str:
    """Escape the characters that are not printable."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs())


def show(*lines: str) -> None:
    """Print lines to stdout."""
    _print(lines, err=False)


def tell(*lines: str) -> None:
    """Print lines to stderr."""
    _print(lines, err=True)


def _print(lines: Iterable[str], err: bool) -> None:
    text = "".join(f"{safe(line).rstrip()}\n" for line in lines)
    click.echo(text.encode(errors="backslashreplace"), nl=False, err=err)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def width(text: str) -> int:
    """Return the number of terminal columns that a text takes."""
    if text.isascii():
        return len(text)
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def clip(text: str, columns: int) -> str:
    """Shorten a text to at most `columns` columns, with an ellipsis."""
    text = safe(text)
    if width(text) <= columns:
        return text
    text = text[: columns - 3]
    while width(text) > columns - 3:
        text = text[:-1]
    return text + "..."


def fit(text: str, columns: int) -> str:
    """Clip or pad a text to exactly `columns` columns."""
    text = clip(text, columns)
    return text + " " * (columns - width(text))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(width(safe(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(fit, row, widths)) for row in rows]


def field(name: str, text: str, indent: int = 9) -> list[str]:
    """Return the wrapped lines of "Name: text", or no lines if the text is empty."""
    from textwrap import wrap

    return wrap(
        safe(text),
        WIDTH,
        initial_indent=(name and f"{name}:").ljust(indent),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def quoted(line: str) -> str:
    return f"  | {clip(line, 2 * WIDTH - 4)}"


@cache
def _is_colourful() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def paint(text: str, colour: str | None) -> str:
    return click.style(text, fg=colour) if colour and _is_colourful() else text


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def step_of(step: int, total: int | None) -> str:
    return f"{step} of {total} ({step * 100 // total}%)" if total else str(step)


def clock(moment: datetime) -> str:
    """Format a moment in local time."""
    return f"{moment.astimezone():%F %T}"
