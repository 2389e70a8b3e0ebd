"""A job file as `dunscaith import` drafts it, with notes for the user, and its YAML text."""

import re
import sys
from collections.abc import Mapping, Sequence

import yaml

from dunscaith.frozen import frozen
from dunscaith.spec.namespace import Key, Value
from dunscaith.spec.reading.mistakes import Mistake
from dunscaith.spec.reading.scalars import resolve

_ORDER = ("name", "command", "env", "workDir", "nodes", "gpusPerNode", "procsPerNode", "timeLimit")
_MAX_INLINE_LIST_LENGTH = 80


@frozen
class Draft:
    keys: tuple[Key, ...]
    notes: tuple[Mistake, ...]


def as_yaml(keys: Sequence[Key]) -> str:
    sections: dict[str, dict[str, Value]] = {}
    for key in keys:
        sections.setdefault(key.namespace, {})[key.name] = key.value
    given = sections.pop("", {})
    top = {name: given[name] for name in _ORDER if name in given} | given
    if sections:
        top["extensions"] = [{"namespace": name, **each} for name, each in sections.items()]
    return yaml.dump(top, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


class _Dumper(yaml.SafeDumper):
    """Lays a job file out as the manual does."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def choose_scalar_style(self) -> str:
        """Keep the block style, which PyYAML drops for a tab or a space at the end of a line."""
        is_block = isinstance(self.event, yaml.ScalarEvent) and self.event.style == "|"
        return "|" if is_block else super().choose_scalar_style()

    def text(self, text: str) -> yaml.Node:
        style: str | None
        if re.fullmatch(r"(?s)(\S.*)?\S\n", text) and re.sub("[\t\n]", "", text).isprintable():
            style = "|"
        elif not text.isprintable():
            style = '"'
        else:  # PyYAML quotes only what YAML 1.1 would misread, which leaves out 1e-4
            style = None if resolve(text) == text else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def items(self, items: Sequence[Value]) -> yaml.Node:
        is_short = len(", ".join(map(str, items))) < _MAX_INLINE_LIST_LENGTH
        is_flat = not any(isinstance(each, Mapping) or "\n" in str(each) for each in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, is_short and is_flat)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
_Dumper.add_representer(tuple, _Dumper.items)
