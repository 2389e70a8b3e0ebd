"""Puts a sweep's values into shell code, so that the shell takes each as text."""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache

from dunscaith.spec.reading.tree import MOST_BYTES
from dunscaith.spec.shell.places import MARK, Findings, Place, search_command, search_script
from dunscaith.spec.sweep import PLACEHOLDER, Params

# No shell gives these characters a meaning, so such a value needs no quotes anywhere.
_PLAIN = re.compile(r"[\w@%+=:,./-]*")
_THROUGH_ENV = "put `{0}: ${{{0}}}` under env, and write ${0} here"
_TOO_LONG = "with its values quoted it passes the limit of 1 MiB; move them to files"


class NotTextError(Exception):
    """A value cannot be kept as text. `at` is the position of its line or argument."""

    def __init__(self, at: int, remedy: str) -> None:
        super().__init__(remedy)
        self.at = at


def fill_code(
    texts: Sequence[str], params: Params, is_script: bool, is_fillable: Sequence[bool]
) -> list[str]:
    """Replace the placeholders in a script's lines or a command's arguments with quoted values.

    Only the texts for which `is_fillable` is true are changed. Raise NotTextError if no quoting is
    safe.
    """
    marked, uses, found = _analyse(tuple(texts), frozenset(params), is_script, tuple(is_fillable))
    values, size = [], 0
    for mark, (at, name) in enumerate(uses):
        value = params[name]
        for place in () if _PLAIN.fullmatch(value) else reversed(found.places.get(mark, [])):
            if (quoted := _quote(value, place)) is None:
                raise NotTextError(at, _remedy(name, place))
            if len(value := quoted) > MOST_BYTES:
                break
        if (size := size + len(value)) > MOST_BYTES:
            raise NotTextError(at, _TOO_LONG)
        values.append(value)
    _check_here_documents(found, uses, params)
    return [MARK.sub(lambda mark: values[int(mark[1])], text) for text in marked]


@lru_cache(maxsize=64)
def _analyse(
    texts: tuple[str, ...], names: frozenset[str], is_script: bool, is_fillable: tuple[bool, ...]
) -> tuple[list[str], list[tuple[int, str]], Findings]:
    """Mark the placeholders and find their places, which are the same for every member."""
    uses: list[tuple[int, str]] = []
    marked: list[str] = []

    def mark(found: re.Match[str]) -> str:
        if found[1] not in names:
            return found[0]
        uses.append((len(marked), found[1]))
        return f"\0{len(uses) - 1}\0"

    for text, may_change in zip(texts, is_fillable, strict=True):
        if "\0" in text:
            raise NotTextError(len(marked), "remove the NUL character")
        marked.append(PLACEHOLDER.sub(mark, text) if may_change else text)
    if not uses:
        return marked, uses, Findings()
    return marked, uses, search_script("\n".join(marked)) if is_script else search_command(marked)


def _quote(value: str, place: Place) -> str | None:
    """Quote a value for its place in shell code. Return None if no quoting is safe there."""
    match place:
        case Place.BARE:
            return shlex.quote(value)
        case Place.ARGUMENT:
            return None if re.match(r"--?[A-Za-z][\w.=-]* ", value) else shlex.quote(value)
        case Place.PROGRAM:
            return None
        case Place.SINGLE_QUOTES:
            return value.replace("'", "'\\''")
        case Place.DOUBLE_QUOTES:
            return re.sub(r'[\\$`"]', r"\\\g<0>", value)
        case Place.DOLLAR_QUOTES:
            return value.replace("\\", "\\\\").replace("'", "\\047")
        case Place.BACKQUOTES | Place.HERE_DOCUMENT:
            return re.sub(r"[\\$`]", r"\\\g<0>", value)
        case Place.COMMENT:
            return value.replace("\n", " ")
        case Place.QUOTED_DEFAULT:
            return None if re.search(r"""["'{}]""", value) else value
        case Place.UNQUOTABLE:
            return value if _PLAIN.fullmatch(value.replace(" ", "")) else None


def _remedy(name: str, place: Place) -> str:
    through_env = _THROUGH_ENV.format(name)
    if place is Place.ARGUMENT:
        return (
            f'the value of ${{{name}}} looks like several arguments; write "${{{name}}}" for one, '
            f"or for several {through_env}"
        )
    if place is Place.PROGRAM:
        return (
            f'the value of ${{{name}}} would run as code; write "${{{name}}}" if it is one '
            f'program\'s path, or else put `{name}: ${{{name}}}` under env and write eval "${name}"'
        )
    return f"the value of ${{{name}}} cannot be kept as text in this place; {through_env}"


def _check_here_documents(found: Findings, uses: Sequence[tuple[int, str]], params: Params) -> None:
    """Refuse a value that would end its here-document, or lose its tabs there."""
    for body, delimiter, strips_tabs in found.documents:
        inside = [uses[int(mark)] for mark in MARK.findall(body)]
        lines = MARK.sub(lambda mark: params[uses[int(mark[1])][1]], body).split("\n")[:-1]
        ends_it = any(delimiter == (each.lstrip("\t") if strips_tabs else each) for each in lines)
        for at, name in inside:
            value = params[name]
            is_culprit = ends_it and ("\n" in value or value.lstrip("\t") in delimiter)
            if is_culprit or (strips_tabs and re.search("(?m)^\t", value)):
                raise NotTextError(at, _remedy(name, Place.HERE_DOCUMENT))
