"""Overrides of a file's values, which come from flags, from `--set` or from the Python API.

A node's *layer* is the flag that set it. Messages name the layer in place of a line.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from numbers import Integral, Real

from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.spec.duration import format_duration
from dunscaith.spec.reading.mistakes import MistakesError, key_excerpt
from dunscaith.spec.reading.scalars import Ambiguous, resolve
from dunscaith.spec.reading.tree import MOST_LEVELS, MOST_VALUES, TOO_DEEP, Node, build

# The mappings whose keys are names of variables, and whose values are always text.
VARIABLES = ("env", "secrets")
BRACKETS = ("[", "{")
# The keys by which a path can name an item of a list.
_NAMING_KEYS = ("namespace", "name")
# In a path, the place after the last item of a list.
END = "-"
# The layer of the arguments that are added to the command.
ARGUMENTS = "--"
SECRETS = ("extensions", "launch", "secrets")
GRID = ("extensions", "sweep", "grid")


@frozen
class Override:
    """A value that replaces the file's at `path`."""

    path: tuple[str, ...]
    node: Node


def flag(name: str, path: Sequence[str], value: str | bool | Sequence[str]) -> Override:
    """Make the override by which the flag `name` sets `path`."""
    if isinstance(value, str | bool):
        return Override(tuple(path), Node(value, 0, str(value), layer=name))
    items = [Node(each, 0, each, layer=name) for each in value]
    return Override(tuple(path), Node(items, 0, levels=1, layer=name))


def assignment(name: str, text: str) -> tuple[str, str]:
    """Parse a flag's NAME=value. A NAME alone takes its value from the environment."""
    key, equals, value = text.partition("=")
    if not equals and key not in os.environ:
        raise BadInputError(f"{name} takes NAME=value, or the name of a variable that is exported")
    return key, value if equals else os.environ[key]


def variable(name: str, path: Sequence[str], text: str) -> Override:
    """Make the override by which the flag `name` sets a variable in the mapping at `path`."""
    key, value = assignment(name, text)
    return flag(name, (*path, key), value)


def setting(text: str) -> Override:
    """Parse the path=value of `--set`. The value is a YAML scalar, or text if the key needs it."""
    dotted, equals, written = text.partition("=")
    path = tuple(dotted.split("."))
    if not equals or not all(path) or len(path) > MOST_LEVELS:
        raise BadInputError("--set takes path=value, such as --set env.SEED=42")
    layer = f"--set {key_excerpt(dotted)}"
    if written.startswith(("'", '"')):
        written = _unquoted(layer, written)
    elif not set(path[:-1]) & set(VARIABLES):
        # No key takes an Ambiguous, so brackets can only come to be text.
        value = Ambiguous() if written.startswith(BRACKETS) else resolve(written)
        return Override(path, Node(value, 0, written, layer=layer))
    return flag(layer, path, written)


def arguments(values: Iterable[object]) -> list[Override]:
    """Make the overrides that append arguments to the command."""
    if isinstance(values, str):
        raise BadInputError("args takes a list, with one item for each argument")
    return [Override(("command", END), node_of(value, ARGUMENTS)) for value in values]


def axis(text: str) -> Override:
    """Parse the name=value,value of `--sweep`. As in CSV, double quotes protect a comma."""
    import csv

    name, _, values = text.partition("=")
    try:
        [row] = csv.reader([values], strict=True, skipinitialspace=True)
    except csv.Error:
        row = []
    if not (name and row and all(row)):
        raise BadInputError("--sweep takes NAME=VALUE,VALUE, such as --sweep lr=1e-4,3e-4")
    return flag("--sweep", (*GRID, name), row)


def given(path: Sequence[str], value: object) -> Override:
    """Make the override that sets `path` to a Python value, which may be a list or a mapping."""
    return Override(tuple(path), node_of(value, key_excerpt(".".join(path))))


def node_of(value: object, layer: str = "", depth: int = 0) -> Node:
    """Convert a Python value to a node. A number's written form is its `str`."""
    if depth > MOST_LEVELS:
        raise BadInputError(TOO_DEEP)
    if isinstance(value, timedelta | os.PathLike):
        value = format_duration(value) if isinstance(value, timedelta) else os.fsdecode(value)
    if isinstance(value, str):
        return Node(str(value), 0, str(value), layer=layer)
    if value is None or isinstance(value, bool):
        return Node(value, 0, "null" if value is None else str(value).lower(), layer=layer)
    if isinstance(value, Integral | Real):
        return Node(resolve(str(value)), 0, str(value), layer=layer)
    if isinstance(value, Mapping):
        entries = {str(key): node_of(item, layer, depth + 1) for key, item in value.items()}
        return Node(entries, 0, levels=1, layer=layer)
    if isinstance(value, Iterable) and not isinstance(value, bytes | set | frozenset):
        if len(items := list(islice(value, MOST_VALUES + 1))) > MOST_VALUES:
            raise BadInputError(f"a list has more than the limit of {MOST_VALUES:,} items")
        return Node([node_of(item, layer, depth + 1) for item in items], 0, levels=1, layer=layer)
    raise BadInputError(f"a job cannot hold a {type(value).__name__}; give text, numbers or lists")


def _unquoted(layer: str, text: str) -> str:
    from dunscaith.spec.reading.yaml_tokens import yaml_tokens

    try:
        node, mistakes = build(yaml_tokens(text))
        if isinstance(node.value, str) and not mistakes:
            return node.value
    except (MistakesError, UnicodeError):
        pass
    raise BadInputError(f"{layer}: its value starts with a quote and is not one quoted string")


def lay(root: Node, override: Override) -> Node:
    """Return a copy of the tree with the override applied. Aliases share nodes, so none changes.

    A null takes a variable out of `env`.
    """
    return _lay(root, override, 0)


def _lay(node: Node | None, override: Override, depth: int) -> Node:
    path, layer = override.path, override.node.layer
    if depth == len(path):
        return override.node
    step, inside = path[depth], ".".join(map(key_excerpt, path[:depth]))
    if node is None or node.value is None:
        is_first = step in ("0", END) and path[depth - 1] not in (*VARIABLES, GRID[-1])
        is_list = inside == "extensions" or is_first
        node = Node([] if is_list else {}, 0, levels=1, layer=layer)
    if (
        isinstance(node.value, dict)
        and path[:-1] == ("env",) == path[:depth]
        and override.node.value is None
    ):
        return node._replace(value={k: each for k, each in node.value.items() if k != step})
    if isinstance(node.value, dict):
        entry = _lay(node.value.get(step), override, depth + 1)
        return node._replace(value={**node.value, step: entry})
    if not isinstance(node.value, list):
        raise BadInputError(f"{layer}: {inside or 'the file'} is one value, and has no keys")
    items, at = list(node.value), _position(node.value, step)
    if at is None and inside == "extensions" and not step.isdecimal():
        at, name = len(items), Node(step, 0, step, layer=layer)
        items.append(Node({"namespace": name}, 0, levels=1, layer=layer))
    if at is None:
        raise BadInputError(
            f'{layer}: {inside or "the file"} is a list with no item "{key_excerpt(step)}"; give a '
            f"position from 0 to {len(items)}"
        )
    items[at : at + 1] = [_lay(items[at] if at < len(items) else None, override, depth + 1)]
    return node._replace(value=items)


def _position(items: list[Node], step: str) -> int | None:
    """Find the list item that a step of a path names. The list's length means a new item."""
    if step == END:
        return len(items)
    if step in map(str, range(len(items) + 1)):
        return int(step)
    for at, item in enumerate(items):
        keys = item.value if isinstance(item.value, dict) else {}
        if any(key in keys and keys[key].written == step for key in _NAMING_KEYS):
            return at
    return None
