"""Rewrites the lines of a file whose mistakes leave no doubt of what was meant."""

import json
import re
from collections.abc import Collection, Iterator, Sequence, ValuesView
from typing import NamedTuple

from dunscaith.errors import BadInputError
from dunscaith.spec.reading.layers import VARIABLES, Override, lay
from dunscaith.spec.reading.mistakes import KeyPath
from dunscaith.spec.reading.scalars import resolve
from dunscaith.spec.reading.tree import Node

MOST_LINES = 60
# No message shows a value under one of these keys.
SECRET_KEYS = {*VARIABLES, "urls", "outputs_s3", "outputsS3"}
# These hold commands, in which people write tokens too.
PRIVATE_KEYS = {*SECRET_KEYS, "setup", "notify", "directives"}
_PLAIN = re.compile(r"(-+|[\w/.])[\w/.=+-]*( [\w/.=+-]+)*", re.ASCII)


class Correction(NamedTuple):
    """The value at `wrong` is taken out, and `right` is set."""

    wrong: KeyPath
    right: Sequence[Override]


def corrected_lines(
    root: Node, mistakes: Collection[KeyPath], corrections: Sequence[Correction], is_json: bool
) -> list[str]:
    """Return each corrected key of the top level in full.

    Return nothing if those would lose a value, keep a mistake, or perhaps show a secret.
    """
    overrides = [override for each in corrections for override in each.right]
    touched = {*(each.wrong[0] for each in corrections), *(each.path[0] for each in overrides)}
    left = set(mistakes) - {each.wrong for each in corrections}
    if not corrections or any(touched.intersection(path[:1]) for path in left):
        return []
    try:
        for each in corrections:
            root = _without(root, each.wrong)
        for override in sorted(overrides, key=lambda each: len(each.path)):
            count, root = _count(root) + _count(override.node), lay(root, override)
            if _count(root) < count:
                return []
    except BadInputError:
        return []
    entries = root.value if isinstance(root.value, dict) else {}
    shown = root._replace(value={key: node for key, node in entries.items() if key in touched})
    if _may_be_secret(shown):
        return []
    if is_json:
        text = json.dumps(shown.plain(), indent=2, default=str)
        lines = text.splitlines()[1:-1]
    else:
        lines = list(_block(shown))
    return lines if len(lines) <= MOST_LINES else []


def inline(node: Node) -> str:
    """Write a value as YAML on one line. A number keeps the form in which it was written."""
    value = node.value
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key)}: {inline(each)}" for key, each in value.items()) + "}"
    return _text(value) if isinstance(value, str) else node.written or "null"


def _text(text: str) -> str:
    is_plain = _PLAIN.fullmatch(text) and text.strip("-")[:1] != " " and text.strip("-")
    return text if is_plain and resolve(text) == text else json.dumps(text, ensure_ascii=False)


def _block(mapping: Node) -> Iterator[str]:
    for key, node in mapping.value.items() if isinstance(mapping.value, dict) else ():
        items = node.value if isinstance(node.value, list) else []
        if isinstance(node.value, dict) and node.value:
            yield from (f"{_text(key)}:", *(f"  {line}" for line in _block(node)))
        elif items and all(isinstance(each.value, dict) and each.value for each in items):
            yield f"{_text(key)}:"
            for first, *rest in map(_block, items):
                yield from (f"  - {first}", *(f"    {line}" for line in rest))
        else:
            yield f"{_text(key)}: {inline(node)}"


def _without(node: Node, path: KeyPath) -> Node:
    step, rest = path[0], path[1:]
    if isinstance(node.value, list) and isinstance(step, int) and rest:
        items = enumerate(node.value)
        return node._replace(value=[_without(x, rest) if at == step else x for at, x in items])
    if not isinstance(node.value, dict) or step not in node.value:
        return node
    kept = {key: each for key, each in node.value.items() if rest or key != step}
    return node._replace(value={k: _without(x, rest) if k == step else x for k, x in kept.items()})


def _count(node: Node) -> int:
    items = node.value.values() if isinstance(node.value, dict) else node.value
    return sum(map(_count, items)) if isinstance(items, list | ValuesView) else items is not None


def _may_be_secret(node: Node) -> bool:
    if isinstance(node.value, dict):
        has_key = any(key in PRIVATE_KEYS or re.search("[=:]", key) for key in node.value)
        return has_key or any(map(_may_be_secret, node.value.values()))
    if isinstance(node.value, list):
        return any(map(_may_be_secret, node.value))
    return "://" in node.written or "@" in node.written
