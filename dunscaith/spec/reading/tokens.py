"""The stream that the YAML and the JSON reader both produce."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    PLAIN = auto()
    """A scalar whose type depends on its text."""
    STRING = auto()
    ALIAS = auto()
    LIST = auto()
    MAPPING = auto()
    END = auto()
    """Closes a list or a mapping."""


class Token(NamedTuple):
    kind: Kind
    line: int
    text: str = ""
    anchor: str | None = None
