"""Validates a parsed file against models, and collects its mistakes with their lines."""

import copy
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dunscaith.errors import BadInputError
from dunscaith.spec.model import FROM_FILE, Model
from dunscaith.spec.reading.corrections import SECRET_KEYS, Correction, corrected_lines
from dunscaith.spec.reading.json_tokens import json_tokens
from dunscaith.spec.reading.layers import BRACKETS, VARIABLES, Override, lay
from dunscaith.spec.reading.mistakes import (
    MOST_SHOWN,
    KeyPath,
    Mistake,
    MistakesError,
    excerpt,
    key_excerpt,
    pointer,
    refusal,
)
from dunscaith.spec.reading.remedies import keys_at, remedy
from dunscaith.spec.reading.scalars import Ambiguous
from dunscaith.spec.reading.tree import MOST_BYTES, Node, build
from dunscaith.spec.spelling import closest

M = TypeVar("M", bound=Model)

_STDIN = 0


class Elsewhere(NamedTuple):
    """What to do with a key that belongs in another place, and the path of that place."""

    remedy: str
    path: tuple[str, ...] = ()
    # If the key is an extension's name, the keys of that extension. It is those that go there.
    section: Collection[str] = ()


def read_bytes(kind: str, path: str) -> bytes:
    """Read a file, or standard input for the path `-`, up to one byte past the size limit."""
    try:
        with open(_STDIN if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        mistake = Mistake(None, f"cannot be read: {reason}; check the path and its permissions")
        raise refusal(f"{kind} {path}", [mistake]) from None


def decode(data: bytes) -> str:
    if len(data) > MOST_BYTES:
        problem = "larger than the limit of 1 MiB; move the data to a file of its own"
        raise MistakesError(Mistake(None, problem))
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"not valid {error.encoding.upper()} text; save the file as UTF-8"
        raise MistakesError(Mistake(line, problem)) from None


def _parse(data: bytes, name: str) -> tuple[Node, list[Mistake]]:
    text = decode(data)
    if name.endswith(".json"):
        return build(json_tokens(text))
    # Importing PyYAML is a noticeable part of a command's start, so only a YAML file pays for it.
    from dunscaith.spec.reading.yaml_tokens import yaml_tokens

    return build(yaml_tokens(text))


class Document:
    """A parsed file that collects every mistake, so that one error can name them all."""

    def __init__(self, kind: str, name: str, data: bytes | Node) -> None:
        """Parse the data. Raise BadInputError if its syntax is wrong."""
        self.kind, self.name, self._subject = kind, name, f"{kind} {name}"
        self._faulty: set[KeyPath] = set()
        self._is_layered = False
        # The dotenv files that the document names. Each is read once, since it may be a pipe.
        self.dotenvs: dict[str, dict[str, str]] = {}
        try:
            self._root, self._mistakes = (
                (data, []) if isinstance(data, Node) else _parse(data, name)
            )
        except MistakesError as error:
            raise refusal(self._subject, error.mistakes) from None
        # The file as it was written, and what mends it.
        self._written, self._corrections = self._root, list[Correction]()
        self.has_lines = isinstance(data, bytes)

    @property
    def root(self) -> Node:
        return self._root

    def fork(self, root: Node, label: str = "") -> "Document":
        """Copy the document with another tree and no mistakes. `label` goes before its messages."""
        fork = copy.copy(self)
        fork._root, fork._mistakes, fork._faulty, fork._is_layered = root, [], set(), True
        fork._corrections = []
        if label:
            fork._subject += f": {label}"
        return fork

    def without(self, path: KeyPath, keep: str) -> "Document":
        """Return a fork in which the mapping at `path` has only the key `keep`."""
        node, kept = self._nearest(path)[0], self._nearest((*path, keep))[0]
        emptied = Override(tuple(map(str, path)), node._replace(value={keep: kept}))
        return self.fork(lay(self._root, emptied))

    def lay(self, overrides: Iterable[Override]) -> None:
        """Apply overrides to the document, in order."""
        for override in overrides:
            self._root, self._is_layered = lay(self._root, override), True

    def keep_text(self, path: KeyPath) -> None:
        """Treat the scalar at `path`, or each scalar of the mapping there, as a string."""
        node, found = self._nearest(path)
        if found == path and node.value is not None and not isinstance(node.value, list):
            if isinstance(node.value, dict):
                node = node._replace(value={k: _as_text(each) for k, each in node.value.items()})
            self.lay([Override(tuple(map(str, path)), _as_text(node))])

    def keep_all_text(self, path: KeyPath) -> None:
        """Treat every scalar below `path` as a string."""
        node, found = self._nearest(path)
        if found == path and node.levels:
            self._root = lay(self._root, Override(tuple(map(str, path)), _all_as_text(node)))

    def layer(self, *path: str | int) -> str:
        """Return the flag that set the value at `path`, or "" if the file did."""
        return self._nearest(path)[0].layer

    def has(self, *path: str | int) -> bool:
        return self.value(*path) is not None

    def value(self, *path: str | int) -> object:
        """Return the plain Python value at `path`, or None if it is absent or empty."""
        node, found = self._nearest(path)
        return node.plain() if found == path else None

    def is_valid(self, *path: str | int) -> bool:
        """Tell whether no mistake has been found at `path` or below it."""
        return path not in self._faulty

    def reject(self, path: KeyPath, remedy: str) -> None:
        """Record a mistake at `path`, with the remedy to show."""
        if not self._mark_faulty(path):
            return
        node, found = self._nearest(path)
        if _is_bracketed(node):
            remedy = "--set takes one scalar; set each item by itself"
        if found == path or not (node.levels or node.value is None):
            self._note(node, f"{pointer(found)}{_describe(found, node)}; {remedy}")
        else:
            self._note(node, f"{pointer(path)} is missing; {remedy}")

    def correct(self, wrong: KeyPath, right: Sequence[Override]) -> None:
        """Have the refusal show the file with `right` in place of the value at `wrong`."""
        if not self.layer(*wrong) and len(self._corrections) <= MOST_SHOWN:
            self._corrections.append(Correction(wrong, right))

    def move(self, wrong: KeyPath, right: tuple[str, ...], section: Collection[str] = ()) -> None:
        node, found = self._nearest(wrong, self._written)
        if found == wrong and not section:
            self.correct(wrong, [Override(right, node)])
        elif found == wrong and isinstance(node.value, dict) and node.value.keys() <= {*section}:
            self.correct(wrong, [Override((*right, k), each) for k, each in node.value.items()])
        else:
            self._faulty.add(wrong)

    def as_written(self, *path: str) -> str:
        return self._nearest(path, self._written)[0].written

    def include(self, error: BadInputError) -> None:
        """Record the mistakes of another file, which this document names."""
        self._mistakes += [Mistake(None, line) for line in str(error).split("\n")]

    def refuse(self, reason: str) -> BadInputError:
        """Return the error for a mistake that concerns the whole file."""
        return refusal(self._subject, [Mistake(None, reason)])

    def refuse_bare_tilde(self, key: str, remedy: str) -> None:
        """Record a mistake if a directory's key is a bare ~, which YAML reads as null."""
        node, found = self._nearest((key,))
        if found and node.value is None and node.written == "~":
            self.reject(found, f"YAML reads that as no value; {remedy}")

    def check(
        self,
        model: type[M],
        path: KeyPath = (),
        *,
        besides: Collection[str] = (),
        elsewhere: Mapping[str, Elsewhere] | None = None,
        fallbacks: Mapping[str, object] | None = None,
    ) -> M:
        """Validate the mapping at `path`, record its wrong keys, and return a model of the rest.

        `besides` are the keys that the caller reads itself. `elsewhere` has a remedy for keys that
        belong in another place. `fallbacks` replace required keys that are wrong.
        """
        self._retry_as_text(model, path, besides)
        given = self._mapping(path, besides)
        try:
            return _validate(model, given)
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        for error in errors:
            if error["type"] == "extra_forbidden":
                self._unknown_key(model, path, error["loc"], besides, elsewhere or {})
            elif self._mark_faulty(place := path + _location(error)):
                self.reject(place, remedy(model, error))
                if error["type"] == "tuple_type" and re.fullmatch(
                    r"[\w.=/-]+", str(error["input"])
                ):
                    self.move(place, (*map(str, place), "0"))
        valid = {key: item for key, item in given.items() if self.is_valid(*path, key)}
        return _validate(model, {**(fallbacks or {}), **valid})

    @property
    def refusal(self) -> BadInputError:
        is_json, corrections = self.name.endswith(".json"), self._corrections
        wrongs = self._faulty - {path[:-1] for path in self._faulty}
        lines = corrected_lines(self._written, wrongs, corrections, is_json)
        return refusal(self._subject, self._mistakes, lines if self.has_lines else [])

    def finish(self) -> None:
        """Raise BadInputError if any mistake was found."""
        if self._mistakes:
            raise self.refusal

    def _mapping(self, path: KeyPath, besides: Collection[str]) -> dict[str, object]:
        value = self.value(*path)
        given = value if isinstance(value, dict) else {}
        return {key: item for key, item in given.items() if key not in besides}

    def _retry_as_text(self, model: type[Model], path: KeyPath, besides: Collection[str]) -> None:
        """Treat a `--set` value as a string where the model accepts only that, as in `name=42`."""
        if not self._is_layered:
            return

        def faults() -> dict[KeyPath, str]:
            errors = _errors(model, self._mapping(path, besides))
            return {path + _location(error): error["type"] for error in errors}

        for place, fault in faults().items():
            (node, found), before = self._nearest(place), self._root
            is_meant_as_list = fault == "tuple_type" and _is_bracketed(node)
            is_scalar = found == place and not isinstance(node.value, list | dict | str)
            if node.layer and is_scalar and not is_meant_as_list:
                self.lay([Override(tuple(map(str, place)), node._replace(value=node.written))])
                if place in faults():
                    self._root = before

    def _unknown_key(
        self,
        model: type[Model],
        path: KeyPath,
        inside: KeyPath,
        besides: Collection[str],
        elsewhere: Mapping[str, Elsewhere],
    ) -> None:
        path, key = path + inside, str(inside[-1])
        if not self._mark_faulty(path):
            return
        known = [*keys_at(model, inside[:-1]), *(besides if len(inside) == 1 else ())]
        if len(inside) == 1 and key in elsewhere:
            remedy, right, section = elsewhere[key]
            if right and not section and self.layer(*path).startswith("--set"):
                remedy = f"write --set {'.'.join(right)}=VALUE"
            elif right:
                self.move(path, right, section)
        elif meant := closest(key, known):
            remedy = f'did you mean "{meant}"?'
        else:
            remedy = f"remove it; the keys here are {', '.join(known)}"
        text = f'{pointer(path)}: unknown object member name "{key_excerpt(key)}"; {remedy}'
        self._note(self._nearest(path)[0], text)

    def _note(self, node: Node, text: str) -> None:
        self._mistakes.append(Mistake(node.line, f"{node.layer}: {text}" if node.layer else text))

    def _mark_faulty(self, path: KeyPath) -> bool:
        """Mark `path` as faulty, and tell whether one more message would still be shown."""
        self._faulty.update(path[:length] for length in range(len(path) + 1))
        return len(self._mistakes) <= MOST_SHOWN

    def _nearest(self, path: KeyPath, root: Node | None = None) -> tuple[Node, KeyPath]:
        """Return the node at the longest prefix of `path` that exists, and that prefix."""
        node = root or self._root
        for length, part in enumerate(path):
            if isinstance(node.value, dict) and part in node.value:
                node = node.value[str(part)]
            elif isinstance(node.value, list) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
            else:
                return node, path[:length]
        return node, path


def _as_text(node: Node) -> Node:
    return node if node.levels or node.value is None else node._replace(value=node.written)


def _all_as_text(node: Node) -> Node:
    if isinstance(node.value, list):
        return node._replace(value=[*map(_all_as_text, node.value)])
    if isinstance(node.value, dict):
        return node._replace(value={key: _all_as_text(each) for key, each in node.value.items()})
    return node._replace(value=node.written) if node.written else node


def _validate(model: type[M], given: Mapping[str, object]) -> M:
    return model.model_validate(given, context=FROM_FILE, by_alias=True, by_name=False)


def _errors(model: type[Model], given: Mapping[str, object]) -> list[ErrorDetails]:
    try:
        _validate(model, given)
    except ValidationError as failure:
        return failure.errors(include_url=False)
    return []


def _is_bracketed(node: Node) -> bool:
    return isinstance(node.value, Ambiguous) and node.written.startswith(BRACKETS)


def _location(error: ErrorDetails) -> KeyPath:
    """Return an error's path, without the step that pydantic adds for a mapping's key."""
    location = error["loc"]
    return location[:-1] if len(location) > 2 and location[-1] == "[key]" else location


def _describe(path: KeyPath, node: Node) -> str:
    """Describe a value for a message, without showing anything that may be a secret."""
    if isinstance(node.value, list | dict):
        kind = "list" if isinstance(node.value, list) else "mapping"
        return f" is a {kind}" if node.value else f" is an empty {kind}"
    if node.value is None and not node.written:
        return " is empty"
    if not path or SECRET_KEYS.intersection(path) or path[-1] == "notify":
        is_typed_variable = len(path) > 1 and path[-2] in VARIABLES and type(node.value) is not str
        return " is not a string" if is_typed_variable else " is not valid"
    shown = excerpt(node.written)
    return f' is "{shown}"' if isinstance(node.value, str) else f" is {shown}"
