"""Expands words as bash would, as far as the script's own text allows.

What is known only when the job runs stays in the word as a hole: its shell text in hexadecimal,
between NULs, which no script has. A word with holes can be split and parsed again like any other.
"""

import ast
import operator
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.shell import Command, Statement, construct_end, statements

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
# A hole is in double quotes, or unquoted, or is syntax that no quotes may go around.
HOLE = re.compile("\0([qus])([0-9a-f]+)\0")

_DECLARERS = ("export", "declare", "typeset", "readonly", "local")
_SETTERS = ("for", "select", "read", "readarray", "mapfile", "unset", "let", "getopts", "printf")
_NAME = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)
_PARAMETER = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!])", re.ASCII)
_SYNTAX = re.compile(r"\{(?=[^{}]*(,|\.\.))[^{}\s'\"$]+\}|\[[!\w-]+\]")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ARITHMETIC |= {ast.Div: operator.floordiv, ast.Mod: operator.mod}
_MOST_EXPANDED = 1024**2
# Markers for a word's end, and for a word that exists even if empty. No script has a surrogate.
_BREAK, _EXISTS = "\ud800", "\ud801"


def hole(text: str, kind: str = "q") -> str:
    """Encode shell text as a hole. `kind` is q (in double quotes), u (unquoted) or s (syntax)."""
    return f"\0{kind}{reveal(text).encode().hex()}\0"


def reveal(word: str) -> str:
    """Replace each hole in a word with its shell text, without quotes."""
    return HOLE.sub(lambda found: bytes.fromhex(found[2]).decode(), word)


def for_shell(word: str) -> str:
    """Return the shell text that bash expands to this word."""
    parts = HOLE.split(word)
    if len(parts) == 1:
        return shlex.quote(word)
    text = ""
    for literal, kind, code in zip(parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True):
        shell = bytes.fromhex(code).decode()
        text += (literal and shlex.quote(literal)) + (f'"{shell}"' if kind == "q" else shell)
    return text


def mentions(text: str) -> set[str]:
    """Return the variables that shell text may read."""
    counted = " ".join(re.findall(r"\(\(.{0,200}\)\)|\$\{\w+\[[^]]{0,200}", text))
    return {*re.findall(r"\$\{?[!#]?([A-Za-z_]\w*)", text), *_NAME.findall(counted)}


def assignments(statement: Statement) -> list[re.Match[str]]:
    """Return a statement's assignments, or none unless it only assigns, and unconditionally."""
    if statement.is_block or len(statement.commands) != 1:
        return []
    words = statement.commands[0].words
    if words[:1] and words[0] in _DECLARERS:
        words = words[2:] if words[1:2] in (("-a",), ("-x",), ("-r",)) else words[1:]
    found = list(filter(None, map(ASSIGNMENT.fullmatch, words)))
    return found if len(found) == len(words) else []


def assigned(command: Command) -> set[str]:
    """Return the variables that a command may set."""
    found = [ASSIGNMENT.match(word) for word in command.words]
    first = next((word for word in command.words if not ASSIGNMENT.match(word)), "export")
    if first in _SETTERS or first.startswith("(("):
        return set(_NAME.findall(re.sub(r"\$\{?\w+", "", " ".join(command.words))))
    names = {each[1] for each in found if each} if first in _DECLARERS else set()
    return names | ({"PWD"} if first in ("cd", "pushd", "popd") else set())


class Variables:
    """The values that the statements so far have set. A scalar is an array of one item."""

    def __init__(self, known: Mapping[str, str], unknowable: Iterable[str]) -> None:
        self._values = {name: [value] for name, value in known.items()}
        self._unknowable = set(unknowable)
        self._left = _MOST_EXPANDED
        # For each variable, those whose values have a hole that reads it.
        self._readers: dict[str, set[str]] = {}

    def follow(self, statement: Statement) -> None:
        """Apply a statement's assignments, and forget each value that it makes uncertain."""
        for name in re.findall(r"\$\{(\w+):?=", statement.text):
            self._forget(name)
        for found in (certain := assignments(statement)):
            name, values = found[1], self._assigned(*found.groups(""))
            read = _read_by(values or [])
            self._forget(name)
            if values is not None and name not in read | self._unknowable:
                self._values[name] = values
                for other in read:
                    self._readers.setdefault(other, set()).add(name)
        for name in () if certain else set[str]().union(*map(assigned, statement.commands)):
            self._forget(name)
            self._unknowable |= {name} if statement.function else set()

    def expand(self, words: Iterable[str]) -> list[str]:
        text = "".join(_BREAK + "".join(self._pieces(word, splits=True)) for word in words)
        return [each.replace(_EXISTS, "") for each in text.split(_BREAK) if each]

    def _forget(self, name: str) -> None:
        for each in (name, *self._readers.pop(name, ())):
            self._values.pop(each, None)

    def _assigned(self, name: str, index: str, plus: str, text: str) -> list[str] | None:
        before = self._values.get(name) if plus else []
        if index or before is None:
            return None
        if text.startswith("(") and text.endswith(")"):
            inside = statements(f": {text[1:-1]}\n")
            words = [word for each in inside for part in each.commands for word in part.words]
            values = [*before, *self.expand(words[1:])]
            # What was unquoted here is split, even where the array is used in quotes.
            return None if "]=" in text else [HOLE.sub(_as_syntax, each) for each in values]
        value = "".join([*before[:1], *self._pieces(text, splits=False)])
        value = value.replace(_EXISTS, "").replace(_BREAK, " ")
        # One word is better read from its variable, whose substitutions then run only once.
        return None if HOLE.search(value) and not re.search(r"\s", value) else [value]

    def _pieces(self, word: str, splits: bool, quoted: bool = False) -> Iterator[str]:
        """Yield the expansion of each part of a word. `splits` turns on word splitting."""
        at, kind, exists = 0, "q" if quoted else "u", _EXISTS if quoted else ""
        while at < len(word):
            found = HOLE.match(word, at) or _PARAMETER.match(word, at)
            found = found or (_SYNTAX.match(word, at) if splits and not quoted else None)
            end = found.end() if found else construct_end(word, at, quoted)
            text, at = word[at:end], end
            if text[0] == "\\":
                keeps = quoted and text[1:] not in '$`"\\\n'
                yield text if keeps else text[1:].replace("\n", "")
            elif not quoted and text[0] in "'\"":
                inside = self._pieces(text[1:-1], splits, True) if text[0] == '"' else [text[1:-1]]
                is_list = re.fullmatch(r'"\$\{\w+\[@\]\}"', text)
                yield _with_quoting("".join(inside), "q") + ("" if is_list else _EXISTS)
            elif text[0] in "$`\0" and text[:2] not in ("$", "$'"):
                values = [_with_quoting(each, kind) + exists for each in self._value(text)]
                yield _BREAK.join(map(_fields, values) if splits and not quoted else values)
            elif text == "~" and not quoted and _starts_path(word[: at - 1], splits):
                yield hole("${HOME}") if word[at : at + 1] in "/:" else hole(text, "s")
            elif len(text) > 1:
                yield hole(text, "s")
            else:
                yield _fields(text) if splits and not quoted else text

    def _value(self, text: str) -> list[str]:
        """Return the values of a variable or a substitution, or a hole if they are unknown."""
        if text[0] == "\0":
            return [text]
        text = f"${{{text[1:]}}}" if _PARAMETER.fullmatch(text) else text
        if found := re.fullmatch(r"(?s)\$\{(\w+)(\[@\]|:-.*)?\}", text):
            values = self._values.get(found[1])
            self._spend(values or [])
            if values is not None and found[2] == "[@]":
                return values
            if values and (values[0] or not found[2]) and "\0s" not in values[0]:
                return values[:1]
        if text.startswith("$((") and len(text) < 200:
            formula = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", self._operand, text[1:])
            if (number := _calculate(formula)) is not None:
                return [str(number)]
        return [hole(text)]

    def _spend(self, values: list[str]) -> None:
        """Count expanded text towards the limit, and raise MistakesError past it."""
        self._left -= sum(map(len, values)) + len(values)
        if self._left < 0:
            raise MistakesError(Mistake(None, "its variables expand to over the limit of 1 MiB"))

    def _operand(self, found: re.Match[str]) -> str:
        value = "".join(self._values.get(found[1], [])[:1])
        return value if re.fullmatch("[0-9]{1,18}", value) else "unknown"


def _starts_path(before: str, splits: bool) -> bool:
    """Tell whether bash expands a tilde after this much of a word, or of an assigned value."""
    return bool(re.fullmatch(r"|\w+=(.*:)?" if splits else "|.*:", before))


def _read_by(values: list[str]) -> set[str]:
    """Return the variables that the holes in these values read."""
    text = " ".join(reveal(found[0]) for value in values for found in HOLE.finditer(value))
    return mentions(text) | ({"PWD"} if re.search("pwd|realpath|readlink", text) else set())


def _as_syntax(found: re.Match[str]) -> str:
    """Turn an unquoted hole into syntax, so that it is never put in quotes."""
    return found[0] if found[1] == "q" else f"\0s{found[2]}\0"


def _with_quoting(text: str, kind: str) -> str:
    """Give each hole in a text the quoting `kind`, unless the hole is syntax."""
    return HOLE.sub(lambda found: found[0] if found[1] == "s" else f"\0{kind}{found[2]}\0", text)


def _fields(value: str) -> str:
    """Split an unquoted value at its spaces, and leave its wildcards to the shell."""
    return re.sub("[*?]", lambda found: hole(found[0], "s"), re.sub("[ \t\n]+", _BREAK, value))


def _calculate(formula: str) -> int | None:
    """Evaluate arithmetic where Python and bash agree: on small numbers that are not negative."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                pass
            case ast.BinOp(left, sign, right):
                number = _ARITHMETIC[type(sign)](value(left), value(right))
            case _:
                number = -1
        if not 0 <= number < 2**63:
            raise ValueError(formula)
        return number

    try:
        is_plain = re.fullmatch(r"[-+*/%() 0-9]+", formula) and not re.search(
            r"[0-9)] *\(", formula
        )
        return value(ast.parse(formula, mode="eval").body) if is_plain else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
