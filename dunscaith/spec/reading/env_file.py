"""Reads a dotenv file."""

import io

from dunscaith.errors import BadInputError
from dunscaith.spec.reading.document import decode, read_bytes
from dunscaith.spec.reading.mistakes import Mistake, MistakesError, refusal
from dunscaith.spec.variables import check_name


def read_dotenv(kind: str, path: str) -> dict[str, str]:
    """Read a dotenv file with no interpolation. Raise BadInputError, which quotes no line."""
    from dotenv.parser import parse_stream

    if path == "-":
        raise BadInputError(f"{kind} -: give a path, such as /dev/fd/3")
    try:
        text = decode(read_bytes(kind, path))
    except MistakesError as error:
        raise refusal(f"{kind} {path}", error.mistakes) from None
    values, mistakes = {}, []
    for key, value, (written, line), failed in parse_stream(io.StringIO(text)):
        try:
            if failed or (key is not None and value is None) or "\0" in written:
                raise ValueError("write NAME=value, and close any quote that the value opens")
            if key is not None:
                values[check_name(key)] = value or ""
        except ValueError as error:
            blank = written[: len(written) - len(written.lstrip())].count("\n")
            mistakes.append(Mistake(line + blank, f"cannot be read; {error}"))
    if mistakes:
        raise refusal(f"{kind} {path}", mistakes)
    return values
