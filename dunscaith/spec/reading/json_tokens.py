"""Turns JSON into tokens, with the line numbers that the standard library does not keep."""

import json
import re
from collections.abc import Iterator

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith.spec.reading.tree import Kind, Token

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}",:\s]+')
_BRACKETS = {"[": Kind.LIST, "{": Kind.MAPPING, "]": Kind.END, "}": Kind.END}
_REMEDY = "JSON has double quotes, no comments and no trailing commas; for YAML, use .yaml"


def json_tokens(text: str) -> Iterator[Token]:
    _check_syntax(text)
    line, counted = 1, 0
    for match in _TOKEN.finditer(text):
        line += text.count("\n", counted, match.start())
        counted, word = match.start(), match[0]
        if word.startswith('"'):
            yield Token(Kind.STRING, line, json.loads(word))
        elif word in ("NaN", "Infinity", "-Infinity"):
            raise MistakesError(Mistake(line, "not valid JSON: write a finite number, or quote it"))
        else:
            yield Token(_BRACKETS.get(word, Kind.PLAIN), line, word)


def _check_syntax(text: str) -> None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise MistakesError(
            Mistake(error.lineno, f"not valid JSON: {problem}; {_REMEDY}")
        ) from None
    except RecursionError:
        # The text is valid up to a depth far past the limit, which its tokens will run into.
        return
