"""Groups the members of a sweep that have failed by their cause and their error."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dunscaith.node.errors import CHILD_FAILED, EXCEPTION, LAST_WORDS, PEER, WITH_ERROR
from dunscaith.policy.evidence import Ending
from dunscaith.policy.fact import Fact
from dunscaith.query.log_end import last_words
from dunscaith.records.events import Ended, Escalated, parse_event
from dunscaith.records.record import Record

LONGEST_ERROR = 500
# Errors are compared by their start, since the advice that follows varies with the circumstances.
COMPARED = 100
# An exit code above this comes from a signal, and the log's last line is then no reason.
SIGNALLED = 128
# A path, or a word with a digit in it and any unit of size, and a run of them.
_DETAIL = (
    r"(?:[^\s'\"]*/[^\s'\"]*|[-+]?[\w.-]*\d[\w.+-]*(?: ?(?:[KMGT]i?B|bytes)\b)?|\b(?:nan|inf)\b)"
)
_DETAILS = re.compile(rf"(?<![\w.-]){_DETAIL}(?:[ ,:]+{_DETAIL})*")


class FailureGroup(Fact):
    """Members that have failed alike. `error` and `log` are those of the first of them."""

    cause: str
    error: str
    count: int
    members: tuple[int, ...]
    # The values that all of them have, and that some other member which has run has not.
    params: dict[str, str]
    log: str | None


class MemberFailure(NamedTuple):
    member: int
    cause: str
    error: str = ""
    # The error without what differs between members that have met the same fault.
    kind: str = ""
    log: str | None = None


def read_failure(record: Record, version: int, member: int, cause: str) -> MemberFailure:
    """Find the error of a member that had finished after `version` events.

    Only its last events are read, since a sweep may have thousands of failures.
    """
    with suppress(OSError, ValueError):
        for number in range(version, 0, -1):
            event = parse_event(record.disk.read(record.paths.event(number)) or b"")
            if isinstance(event, Ended):
                return MemberFailure(member, cause, *error_of(record, event.attempt, event.ending))
            if isinstance(event, Escalated):
                return MemberFailure(member, cause, event.reason, _kind(event.reason, ()))
    return MemberFailure(member, cause)


def group_failures(
    failures: Iterable[MemberFailure], params: Mapping[int, Mapping[str, str]]
) -> tuple[FailureGroup, ...]:
    """Group failures, the most frequent first. `params` has those of each member that has run."""
    alike = defaultdict[tuple[str, str], list[MemberFailure]](list)
    for each in failures:
        alike[each.cause, each.kind].append(each)
    everywhere = _shared(list(params.values())) if alike else {}
    groups = []
    for first, *others in sorted(alike.values(), key=len, reverse=True):
        members = (first.member, *(each.member for each in others))
        shared = _shared([params[each] for each in members]) if others else {}
        groups.append(
            FailureGroup(
                cause=first.cause,
                error=first.error,
                count=len(members),
                members=members,
                params={name: shared[name] for name in shared if name not in everywhere},
                log=first.log,
            )
        )
    return tuple(groups)


def _shared(points: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {k: v for k, v in points[0].items() if all(each.get(k) == v for each in points)}


def error_of(record: Record, attempt: int, ending: Ending) -> tuple[str, str, str | None]:
    """Return an attempt's error, its kind, and the log that has it."""
    if (failure := ending.failure) is None:
        return ending.detail, _kind(ending.detail, ending.bad_nodes), None
    log = record.paths.attempt(attempt).logs / failure.log
    lines = (each[:LONGEST_ERROR] for each in last_words(record.disk, log))
    error = _error_line(lines, has_exited=0 < failure.exit_code <= SIGNALLED)
    if not error:
        return (code := f"exit code {failure.exit_code}"), code, str(log)
    return error, _kind(error, (failure.node, *ending.bad_nodes)), str(log)


def _error_line(backwards: Iterable[str], has_exited: bool) -> str:
    """Find the exception that a log ends with, or else the last line of a program that has exited.

    An exception about a lost peer counts only if there is no other.
    """
    ordinary, about_peer, last = 0, "", ""
    for line in (each for each in backwards if not each.startswith("srun: ")):
        last = last or line.strip()
        if not (found := EXCEPTION.match(line)):
            if (ordinary := ordinary + (not WITH_ERROR.match(line))) > LAST_WORDS:
                break
        elif PEER.search(found[1]):
            about_peer = found[1]
        elif not CHILD_FAILED.match(found[1]):
            return found[1]
    return about_peer or (last if has_exited else "")


def _kind(error: str, nodes: Iterable[str]) -> str:
    """Blank out an error's numbers, paths and nodes."""
    for node in nodes:
        error = re.sub(rf"\b{re.escape(node)}\b", "0", error) if node in error else error
    return _DETAILS.sub("#", error)[:COMPARED]
