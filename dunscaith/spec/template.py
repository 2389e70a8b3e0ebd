"""A sweep's file as it was submitted, which its record keeps in order to make further members."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dunscaith.frozen import frozen
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import Override
from dunscaith.spec.reading.scalars import Ambiguous
from dunscaith.spec.reading.tree import Node
from dunscaith.spec.sweep import PLACEHOLDER

SECRET_KEYS = ("secrets", "accessKey", "secretKey", "access_key", "secret_key")
_NO_SECRET = "-"


@frozen
class Template:
    """The file with its flags applied, its placeholders unfilled, and no secret's value."""

    kind: str
    name: str
    root: Node
    # Where it was submitted, which is where its relative paths start.
    directory: str
    dotenvs: Mapping[str, Mapping[str, str]]
    retries: Sequence[str] = ()
    # The overrides that all members have been given since, and the flags that only some have.
    changes: Sequence[Override] = ()
    partial_changes: Sequence[str] = ()

    @classmethod
    def of(cls, document: Document, axes: Collection[str], secrets: Collection[str]) -> "Template":
        """Make the template of a document. `secrets` are the paths of its secrets files."""
        dotenvs = {
            path: dict.fromkeys(values, _NO_SECRET) if path in secrets else values
            for path, values in document.dotenvs.items()
        }
        root = without_secrets(document.root, axes, is_secret=False)
        return cls(document.kind, document.name, root, os.path.abspath("."), dotenvs)

    def document(self) -> Document:
        document = Document(self.kind, self.name, self.root)
        document.dotenvs = {path: dict(values) for path, values in self.dotenvs.items()}
        return document

    def after(self, overrides: Sequence[Override], are_for_all: bool) -> "Template":
        """Return the template after a change to all of the members, or only to some."""
        if are_for_all:
            return replace(self, changes=(*self.changes, *overrides))
        flags = (*self.partial_changes, *(".".join(each.path) for each in overrides))
        return replace(self, partial_changes=tuple(dict.fromkeys(flags)))

    def encode(self) -> bytes:
        changes = [(each.path, _encode(each.node)) for each in self.changes]
        return json.dumps(vars(self) | {"root": _encode(self.root), "changes": changes}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Template":
        """Raise ValueError, LookupError or TypeError if the data is damaged."""
        keys = json.loads(data)
        changes = [Override(tuple(path), _decode(node)) for path, node in keys["changes"]]
        return cls(**keys | {"root": _decode(keys["root"]), "changes": changes})


def without_secrets(node: Node, axes: Collection[str], is_secret: bool) -> Node:
    """Blank each secret out, except for its placeholders, by which members would differ."""
    if isinstance(node.value, list):
        return node._replace(value=[without_secrets(each, axes, is_secret) for each in node.value])
    if isinstance(node.value, dict):
        entries = {
            key: item
            if key == "env" and not is_secret
            else without_secrets(item, axes, is_secret or key in SECRET_KEYS)
            for key, item in node.value.items()
        }
        return node._replace(value=entries)
    if not is_secret or node.value is None:
        return node
    placeholders = (each[0] for each in PLACEHOLDER.finditer(node.written) if each[1] in axes)
    return node._replace(value=(text := "".join([_NO_SECRET, *placeholders])), written=text)


def _encode(node: Node) -> dict[str, Any]:
    keys = node._asdict()
    if isinstance(node.value, list):
        keys["value"] = [*map(_encode, node.value)]
    elif isinstance(node.value, dict):
        keys["value"] = {key: _encode(item) for key, item in node.value.items()}
    elif isinstance(node.value, Ambiguous):
        del keys["value"]
    return keys


def _decode(keys: dict[str, Any]) -> Node:
    value = keys.get("value", Ambiguous())
    if isinstance(value, list):
        value = [*map(_decode, value)]
    elif isinstance(value, dict):
        value = {key: _decode(item) for key, item in value.items()}
    return Node(**keys | {"value": value})
