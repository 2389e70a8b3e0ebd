"""The mistakes found in a file, and the error message that lists them."""

import re
from collections.abc import Iterable, Sequence

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen

MOST_SHOWN = 50
PASTE = "take out what is wrong, and paste these lines, which replace any key of the same name:"
_LONGEST_VALUE = 60

KeyPath = tuple[str | int, ...]


@frozen
class Mistake:
    line: int | None
    text: str


class MistakesError(Exception):
    """Mistakes after which a file cannot be read any further."""

    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__(*mistakes)
        self.mistakes = mistakes


def refusal(
    subject: str, mistakes: Iterable[Mistake], corrected: Sequence[str] = ()
) -> BadInputError:
    """Return an error with a line for each mistake, in the file's order, and any lines to paste."""
    ordered = sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake.line or 0)
    lines = [f"line {each.line}: {each.text}" if each.line else each.text for each in ordered]
    if len(lines) > MOST_SHOWN:
        lines[MOST_SHOWN:] = [f"there are more mistakes than these {MOST_SHOWN}"]
    lines = [f"{subject}: {line}" for line in [*lines, *([PASTE] if corrected else [])]]
    return BadInputError("\n".join(map(_printable, [*lines, *corrected])))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def excerpt(text: str) -> str:
    """Shorten a value for a message. Most of a URL is left out, since it may be a secret."""
    shown = re.sub(r"(?s)://.+", "://...", text)
    if "@" in shown:
        shown = f"...@{shown.rpartition('@')[2]}"
    return shown if len(shown) <= _LONGEST_VALUE else f"{shown[:_LONGEST_VALUE]}..."


def key_excerpt(key: str | int) -> str:
    """Shorten a key for a message. What follows `=` or `:` is a value, and may be a secret."""
    return excerpt(re.sub(r"(?s)([=:]).+", r"\1...", str(key)))


def pointer(path: KeyPath) -> str:
    """Format a path as a JSON pointer, such as /recovery/rules/0."""
    return "".join(f"/{key_excerpt(key)}" for key in path) or "the file"
