"""What is wrong with a file, and the message that says so."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from dunscaith.errors import BadInputError

MOST_SHOWN = 50
_LONGEST_VALUE = 60

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Mistake:
    line: int | None
    text: str


class MistakesError(Exception):
    """Reading stopped at these mistakes."""

    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__(*mistakes)
        self.mistakes = mistakes


def refusal(subject: str, mistakes: Iterable[Mistake]) -> BadInputError:
    """One line for each mistake, in the order of the file."""
    ordered = sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake.line or 0)
    lines = [f"line {each.line}: {each.text}" if each.line else each.text for each in ordered]
    if len(lines) > MOST_SHOWN:
        lines[MOST_SHOWN:] = [f"there are more mistakes than these {MOST_SHOWN}"]
    return BadInputError("\n".join(_printable(f"{subject}: {line}") for line in lines))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def excerpt(text: str) -> str:
    """Enough of a value to find it by. Most of a URL is left out, since it may be a secret."""
    shown = re.sub(r"(?s)://.+", "://...", text)
    if "@" in shown:
        shown = f"...@{shown.rpartition('@')[2]}"
    return shown if len(shown) <= _LONGEST_VALUE else f"{shown[:_LONGEST_VALUE]}..."


def key_excerpt(key: str | int) -> str:
    """What follows `=` or `:` in a key is a misplaced value, and may be a secret too."""
    return excerpt(re.sub(r"(?s)([=:]).+", r"\1...", str(key)))


def pointer(path: KeyPath) -> str:
    return "".join(f"/{key_excerpt(key)}" for key in path) or "the file"
