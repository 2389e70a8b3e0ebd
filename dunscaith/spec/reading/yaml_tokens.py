"""Turns YAML into tokens with PyYAML's parser, without resolving the types of scalars."""

import re
from collections.abc import Iterator

import yaml

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith.spec.reading.scalars import resolve
from dunscaith.spec.reading.tree import TOO_DEEP, Kind, Token

# What YAML forbids, and the three characters that end a line in YAML 1.1 but not in 1.2.
_UNREADABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# JSON writers escape an emoji as two surrogates, which libyaml refuses.
_SURROGATE_PAIR = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]")
_CORE = "tag:yaml.org,2002:"
_TYPES = {f"{_CORE}{kind.__name__}": kind for kind in (int, float, bool)} | {
    f"{_CORE}null": type(None)
}
_REMEDY = "check the indentation, and quote any value that has one of : # * & ! % @ [ ] { }"
_ESCAPE_REMEDY = "write the character itself, or use single quotes, where \\ is no escape"


def yaml_tokens(text: str) -> Iterator[Token]:
    """Yield the tokens of every document, one document after another."""
    if found := _UNREADABLE.search(text):
        escape = f"\\u{ord(found[0]):04x}"
        remedy = f'remove the control character, or write it as "{escape}" in double quotes'
        raise MistakesError(Mistake(text.count("\n", 0, found.start()) + 1, remedy))
    fast = yaml.__with_libyaml__ and not _SURROGATE_PAIR.search(text)
    loader = yaml.CBaseLoader if fast else yaml.BaseLoader
    try:
        for event in yaml.parse(text, loader):
            if token := _token(event):
                yield token
    except yaml.MarkedYAMLError as error:
        raise MistakesError(_syntax_mistake(error, text)) from None
    except (ValueError, OverflowError):
        # PyYAML does not check that a \U escape, or a tag's % escapes, spell a character.
        problem = f"not valid YAML: an escape spells no character; {_ESCAPE_REMEDY}"
        raise MistakesError(Mistake(None, problem)) from None


def _token(event: yaml.Event) -> Token | None:
    line = event.start_mark.line + 1 if event.start_mark else 1
    if isinstance(event, yaml.ScalarEvent):
        return Token(_scalar_kind(event, line), line, _join_surrogates(event.value), event.anchor)
    if isinstance(event, yaml.AliasEvent):
        return Token(Kind.ALIAS, line, event.anchor or "")
    if isinstance(event, yaml.CollectionStartEvent):
        is_list = isinstance(event, yaml.SequenceStartEvent)
        if event.tag not in (None, "!", _CORE + ("seq" if is_list else "map")):
            raise _unknown_tag(line)
        return Token(Kind.LIST if is_list else Kind.MAPPING, line, anchor=event.anchor)
    return Token(Kind.END, line) if isinstance(event, yaml.CollectionEndEvent) else None


def _join_surrogates(text: str) -> str:
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _scalar_kind(event: yaml.ScalarEvent, line: int) -> Kind:
    if event.tag is None:
        return Kind.STRING if event.style else Kind.PLAIN
    if event.tag == f"{_CORE}str":
        return Kind.STRING
    if _TYPES.get(event.tag) is type(resolve(event.value)):
        return Kind.PLAIN
    raise _unknown_tag(line)


def _unknown_tag(line: int) -> MistakesError:
    return MistakesError(Mistake(line, "remove the tag, or quote the value if ! is part of it"))


def _syntax_mistake(error: yaml.MarkedYAMLError, text: str) -> Mistake:
    """Describe a syntax error. PyYAML's own message quotes the line, which may hold a secret."""
    lines = text.splitlines() or [""]
    at = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    problem = error.problem or ""
    if "nesting depth" in problem:
        # libyaml looks ahead, so it can reach its own, larger limit first.
        return Mistake(at + 1, TOO_DEEP)
    if error.context_mark and error.context_mark.line < at:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    remedy = _REMEDY
    if re.match(" *\t", lines[at]):
        remedy = "indent with spaces, not tabs"
    elif lines[at].startswith("```"):
        remedy = "remove the Markdown fence"
    elif "\N{NO-BREAK SPACE}" in "".join(lines[max(at - 1, 0) : at + 1]):
        remedy = "replace the no-break space on this line or the one before with a plain space"
    elif "escape" in problem or "hexdecimal" in problem:
        remedy = _ESCAPE_REMEDY
    return Mistake(at + 1, f"not valid YAML: {problem}; {remedy}")
