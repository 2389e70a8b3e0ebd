"""What an unquoted scalar means under YAML 1.2's core schema, of which JSON's is a subset."""

import re

from dunscaith.frozen import frozen


@frozen
class Ambiguous:
    """A number that readers disagree on, such as 010. No key of any model takes one."""


Scalar = str | int | float | bool | Ambiguous | None

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,29})|0o[0-7]{1,30}|0x[0-9a-fA-F]{1,30}")
# Leading zeros, too many digits, and what is not a finite number.
_AMBIGUOUS = re.compile(
    r"[-+]?([0-9]+|\.(inf|Inf|INF))|0o[0-7]+|0x[0-9a-fA-F]+|\.(nan|NaN|NAN)",
)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def resolve(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _AMBIGUOUS.fullmatch(text):
        return Ambiguous()
    return float(text) if _FLOAT.fullmatch(text) else text
