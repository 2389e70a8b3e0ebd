"""Splits a bash script into statements, each with its original text and its simple commands.

This reader keeps quotes and positions and refuses bad syntax, so that text can be moved intact.
`spec.shell.places` does the opposite: it removes quotes and accepts anything.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dunscaith.spec.reading.mistakes import Mistake, MistakesError

MOST_LEVELS = 32
TOO_DEEP = (
    f"its quotes or substitutions are nested too deeply, past the limit of {MOST_LEVELS} levels"
)

_GAP = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"(?:[0-9]{0,3}(?:<<<|<<-?|>>|[<>]&|>\||[<>](?!\())|&>>?)[ \t]*")
_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|\(\s*\)|\((?!\()|[;&|)\n]")
_HEREDOC = re.compile(r"[0-9]*<<(-?)(?!<)\s*(.+)")
_OPENER = re.compile(r"\$?\(\(|[$<>=@!?*+]\(|\$\{|\$?'|[\"`]")
_CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")"}
_CLOSERS |= dict.fromkeys(("for", "select", "while", "until"), "done")
_JOINERS = ("&&", "||", "|", "|&", "()")


@dataclass(frozen=True)
class Command:
    """A simple command as written. `start` and `end` are offsets into its statement's text."""

    words: tuple[str, ...] = ()
    redirections: tuple[str, ...] = ()
    start: int = 0
    end: int = 0
    # The operator that ends the command.
    then: str = ""


@dataclass(frozen=True)
class Statement:
    line: int
    text: str
    commands: tuple[Command, ...]
    # An if, a loop, a group or a function, or something with a here-document.
    is_block: bool = False
    # The name of the function that the statement defines.
    function: str = ""


class _UnclosedError(Exception):
    def __init__(self, at: int, opener: str) -> None:
        self.at, self.opener = at, opener


def statements(text: str, line: int = 1) -> list[Statement]:
    """Split text whose first line has the number `line`. Raise MistakesError for bad syntax."""
    found, counted = [], 0
    try:
        for tokens in _groups(text):
            line, counted = line + text.count("\n", counted, tokens[0].start), tokens[0].start
            found.append(_statement(text, tokens, line))
    except _UnclosedError as error:
        line += text.count("\n", counted, error.at)
        problem = f"this {error.opener} is never finished; `bash -n` checks a script's syntax"
        raise MistakesError(Mistake(line, problem)) from None
    return found


def construct_end(text: str, at: int, in_quotes: bool = False, level: int = 0) -> int:
    """Return the end of the character, quotation or substitution that starts at `at`."""
    found = _OPENER.match(text, at)
    if not found or (in_quotes and found[0] not in ("$((", "$(", "${", "`")):
        return min(at + (2 if text[at] == "\\" else 1), len(text))
    if (level := level + 1) > MOST_LEVELS:
        raise MistakesError(Mistake(None, TOO_DEEP))
    opener, end, depth = found[0], found.end(), found[0].count("(")
    if depth == 1:
        for token in _tokens(text, end, level):
            depth += (token.text == "(") - (token.text == ")")
            if not depth:
                return token.end
        raise _UnclosedError(at, opener)
    closer = {"{": "}", "(": ")"}.get(opener[-1], opener[-1])
    while end < len(text):
        depth += (text[end] == "(") - (text[end] == ")") if closer == ")" else 0
        if text[end] == closer and not depth:
            return end + 1
        if closer in "'`)":
            end += 2 if text[end] == "\\" and opener != "'" else 1
        else:
            end = construct_end(text, end, closer == '"' or (in_quotes and text[end] == "'"), level)
    raise _UnclosedError(at, opener)


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    start: int
    end: int


def _tokens(text: str, at: int = 0, level: int = 0) -> Iterator[_Token]:
    """Yield bash's tokens. A line's here-documents are part of the token for its newline."""
    heredocs: list[re.Match[str]] = []
    while (gap := _GAP.match(text, at)) and (start := gap.end()) < len(text):
        if found := _REDIRECTION.match(text, start):
            if (at := _word_end(text, found.end(), level)) == found.end() or text[
                found.end()
            ] == "#":
                raise _UnclosedError(start, "redirection")
            heredocs += filter(None, [_HEREDOC.match(text, start, at)])
            yield _Token("redirection", text[start:at], start, at)
        elif found := _OPERATOR.match(text, start):
            at = found.end()
            while found[0] == "\n" and heredocs:
                at = _heredoc_end(text, at, heredocs.pop(0))
            yield _Token("operator", re.sub(r"\(\s*\)", "()", found[0]), start, at)
        else:
            at = _word_end(text, start, level)
            yield _Token("word", text[start:at], start, at)


def _word_end(text: str, at: int, level: int) -> int:
    if text.startswith("[[ ", start := at):
        while not text.startswith("]]", at):
            if at == len(text):
                raise _UnclosedError(start, "[[")
            at = construct_end(text, at, level=level)
    while at < len(text) and (text[at] not in " \t\n;&|()<>" or _OPENER.match(text, at)):
        at = construct_end(text, at, level=level)
    return at


def _heredoc_end(text: str, at: int, heredoc: re.Match[str]) -> int:
    word = re.escape(re.sub(r"""['"\\]""", "", heredoc[2]))
    tabs = "\t*" if heredoc[1] else ""
    if found := re.compile(f"(?m)^{tabs}{word}$\n?").search(text, at):
        return found.end()
    raise _UnclosedError(heredoc.start(), "here-document")


def _groups(text: str) -> Iterator[list[_Token]]:
    """Yield the tokens of each statement, with bash's reserved words marked as keywords."""
    group, blocks, awaits_body = list[_Token](), list[_Token](), False
    for token in _tokens(text + "\n"):
        is_first = not group or group[-1].kind in ("operator", "keyword")
        if token.text == "\n" and (not group or (group[-1].text in _JOINERS and is_first)):
            continue
        awaits_body |= is_first and token.text == "function"
        if token.text in _CLOSERS and (is_first or awaits_body):
            blocks.append(token := replace(token, kind="keyword"))
            awaits_body = False
        elif blocks and token.text == _CLOSERS[blocks[-1].text] and (is_first or token.text == ")"):
            blocks.pop()
            token = replace(token, kind="keyword")
        elif is_first and token.text in ("then", "else", "elif", "do", "!"):
            token = replace(token, kind="keyword")
        group.append(token)
        if token.text not in ("\n", ";", "&") or blocks or awaits_body:
            continue
        if token.text == "\n" or not any(_HEREDOC.match(each.text) for each in group):
            yield group
            group = []
    if group:
        unclosed = (blocks or group)[-1]
        raise _UnclosedError(unclosed.start, f"`{unclosed.text}`")


def _statement(text: str, tokens: list[_Token], line: int) -> Statement:
    start, commands, held = tokens[0].start, [], list[_Token]()
    for token in tokens:
        if token.kind in ("word", "redirection") or token.text in ("for", "select", "case"):
            held.append(token)
            continue
        # What comes before a ) that closes nothing is a pattern of a case.
        if held and (token.text, token.kind) != (")", "operator"):
            words = tuple(each.text for each in held if each.kind != "redirection")
            others = tuple(each.text for each in held if each.kind == "redirection")
            span = held[0].start - start, held[-1].end - start
            commands.append(Command(words, others, *span, token.text))
        held = []
    has_heredoc = any(_HEREDOC.match(each.text) for each in tokens)
    last = tokens[-1] if has_heredoc or tokens[-1].text == "&" else tokens[-2:][0]
    written = text[start : last.end].removesuffix("\n")
    named = re.match(r"function\s+([^\s(]+)|([^\s(=]+)\s*\(\s*\)", written)
    is_block = has_heredoc or any(each.kind == "keyword" for each in tokens)
    return Statement(
        line, written, tuple(commands), is_block, named[1] or named[2] if named else ""
    )
