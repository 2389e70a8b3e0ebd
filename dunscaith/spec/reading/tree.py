"""Builds a tree of values from tokens, with aliases and merges, unique keys and size limits."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from dunscaith.spec.reading.mistakes import KeyPath, Mistake, MistakesError, pointer
from dunscaith.spec.reading.scalars import Scalar, resolve

MOST_BYTES = 1024**2
MOST_LEVELS = 32
MOST_VALUES = 50_000
TOO_DEEP = f"nested past the limit of {MOST_LEVELS} levels; check the brackets and the indentation"

_MERGE = "<<"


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
    """An item of the stream that the YAML and the JSON reader both produce."""

    kind: Kind
    line: int
    text: str = ""
    anchor: str | None = None


class Node(NamedTuple):
    """A value in a file, with its position and its original text."""

    value: "Scalar | list[Node] | dict[str, Node]"
    line: int
    """In a mapping, the line of the key."""
    written: str = ""
    """A scalar's text, before its type was resolved."""
    levels: int = 0
    """How deeply lists and mappings are nested in the value. 0 for a scalar."""
    layer: str = ""
    """The flag that set the value, if the file did not."""

    def plain(self) -> object:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


class _Anchored(NamedTuple):
    node: Node
    values: int
    characters: int


def build(tokens: Iterator[Token]) -> tuple[Node, list[Mistake]]:
    """Return the first document's tree, and the mistakes that did not stop the reading."""
    builder = _Builder(tokens)
    root = Node(None, 1)
    try:
        for number, token in enumerate(tokens):
            node = builder.node(token, ())
            if number == 0:
                root = node
            elif node.value is not None or node.written:
                remedy = "a second document starts here; keep one document in a file"
                builder.mistakes.append(Mistake(token.line, remedy))
                break
    except MistakesError as error:
        raise MistakesError(*builder.mistakes, *error.mistakes) from None
    return root, builder.mistakes


class _Builder:
    """Builds nodes. An alias shares its anchor's node, but counts in full towards the limits."""

    def __init__(self, tokens: Iterator[Token]) -> None:
        self.mistakes: list[Mistake] = []
        self._tokens = tokens
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._characters = 0

    def node(self, token: Token, path: KeyPath) -> Node:
        if token.kind is Kind.ALIAS:
            return self._alias(token, path)
        if token.anchor is None:
            return self._new(token, path)
        self._anchors.pop(token.anchor, None)
        values, characters = self._values, self._characters
        node = self._new(token, path)
        self._anchors[token.anchor] = _Anchored(
            node, self._values - values, self._characters - characters
        )
        return node

    def _new(self, token: Token, path: KeyPath) -> Node:
        self._charge(token.line, 1, len(token.text))
        if token.kind is Kind.STRING:
            return Node(token.text, token.line, token.text)
        if token.kind is Kind.PLAIN:
            return Node(resolve(token.text), token.line, token.text)
        _check_depth(token.line, len(path) + 1)
        if token.kind is Kind.LIST:
            items = [self.node(each, (*path, at)) for at, each in enumerate(self._inside())]
            return Node(items, token.line, levels=_levels(items))
        entries = self._entries(path)
        return Node(entries, token.line, levels=_levels(entries.values()))

    def _inside(self) -> Iterator[Token]:
        while (token := next(self._tokens)).kind is not Kind.END:
            yield token

    def _entries(self, path: KeyPath) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for token in self._inside():
            key = self._key(token, path)
            node = self.node(next(self._tokens), (*path, key))
            if key in lines:
                remedy = f"is given twice, first on line {lines[key]}; keep only one"
                self.mistakes.append(Mistake(token.line, f"{pointer((*path, key))} {remedy}"))
            elif key == _MERGE and token.kind is Kind.PLAIN:
                merged = self._merge(node, (*path, key))
            else:
                entries[key] = node._replace(line=token.line)
            lines.setdefault(key, token.line)
        return merged | entries

    def _key(self, token: Token, path: KeyPath) -> str:
        key = self.node(token, (*path, "?"))
        if key.levels:
            remedy = "a key must be a string; quote a value that starts with { or ["
        elif key.written.encode(errors="ignore").decode() != key.written:
            remedy = "remove the lone surrogate from the key, which is half of a character"
        else:
            return key.written
        raise MistakesError(Mistake(token.line, f"{pointer(path)}: {remedy}"))

    def _merge(self, node: Node, path: KeyPath) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in reversed(node.value) if isinstance(node.value, list) else [node]:
            if isinstance(source.value, dict):
                merged.update(source.value)
            else:
                remedy = "merge a mapping or a list of mappings, such as <<: *defaults"
                self.mistakes.append(Mistake(node.line, f"{pointer(path)}: {remedy}"))
        return merged

    def _alias(self, token: Token, path: KeyPath) -> Node:
        anchored = self._anchors.get(token.text)
        if anchored is None:
            remedy = "this alias has no finished anchor before it; quote a value that starts with *"
            raise MistakesError(Mistake(token.line, f"{pointer(path)}: {remedy}"))
        self._charge(token.line, anchored.values, anchored.characters)
        _check_depth(token.line, len(path) + anchored.node.levels)
        return anchored.node._replace(line=token.line)

    def _charge(self, line: int, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            limit = f"{MOST_VALUES} keys and values" if self._values > MOST_VALUES else "1 MiB"
            problem = f"the file passes the limit of {limit}, counting each alias in full"
            raise MistakesError(Mistake(line, f"{problem}; move the data to a file of its own"))


def _levels(children: Iterable[Node]) -> int:
    return 1 + max((child.levels for child in children), default=0)


def _check_depth(line: int, levels: int) -> None:
    if levels > MOST_LEVELS:
        raise MistakesError(Mistake(line, TOO_DEEP))
