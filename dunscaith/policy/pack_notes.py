"""Keeps the notes of a pack's members in the one note that the pack can have.

Each is `INDEX.ATTEMPT=CODE`. The code is `ok` or the start of the cause, and a dot if it is clean.
"""

from urllib.parse import parse_qsl, urlencode

from dunscaith.policy.evidence import Note
from dunscaith.spec.words import Cause

# What is left of the 255 bytes that the accounts keep of a job's name.
LONGEST = 190
_CODES: dict[str, Cause | None] = {"ok": None, **{each[:3]: each for each in Cause}}


def with_member(text: str, index: int, note: Note) -> str:
    """Add a member's note to a pack's. If they are too long, drop the oldest."""
    code = next(code for code, cause in _CODES.items() if cause is note.cause)
    entries = [
        *(
            dict(parse_qsl(text)) | {f"{index}.{note.attempt}": code + ("." if note.clean else "")}
        ).items()
    ]
    while len(urlencode(entries)) > LONGEST:
        del entries[0]
    return urlencode(entries)


def of_member(text: str, index: int, attempt: int) -> str:
    """Return the note of one attempt of a member as a job of its own would have it, or nothing."""
    entries = dict(parse_qsl(text))
    if "byOwner" in entries:  # the sweep has been cancelled
        return Note(attempt=attempt, by_owner=True).text
    code = entries.get(f"{index}.{attempt}", "")
    if code.removesuffix(".") not in _CODES:
        return ""
    cause = _CODES[code.removesuffix(".")]
    return Note(
        attempt=attempt, succeeded=cause is None, cause=cause, clean=code.endswith(".")
    ).text
