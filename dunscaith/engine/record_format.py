"""Upgrade the format version of a job's record, before writing an event that needs that."""

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.records.events import Event, FormatRaised
from dunscaith.records.format import format_of
from dunscaith.records.record import Record


def append(host: Host, record: Record, event: Event) -> bool:
    """Do as `Record.append` does, after upgrading the job's format if the event needs that."""
    return raise_format(host, record, event) and record.append(event)


def raise_format(host: Host, record: Record, event: Event) -> bool:
    """Upgrade the job's format as far as the event needs. Return False if outrun.

    Raise an error if a release that has to go on with the job could not read that format.
    """
    needed = format_of(event)
    if needed <= record.format:
        return True
    if obstacle := _older_release(host, record, needed):
        raise DunscaithError(f"job {record.id} would need format {needed}, and {obstacle}")
    return record.append(FormatRaised(format=needed))


def older_python(host: Host, python: str, needed: int) -> str | None:
    """Return why this Python's dunscaith is too old for a format, if it is known to be."""
    return _too_old(python, host.known_format(python), needed) if needed > 1 else None


def _too_old(python: str, known: int | None, needed: int) -> str | None:
    if known is None or known >= needed:
        return None
    return f"the dunscaith of {python} knows format {known}; upgrade that one too"


def _older_release(host: Host, record: Record, needed: int) -> str | None:
    """Return which of the job's Python and its supervisor is too old for a format, if either is."""
    state, python = record.state, record.job.python
    last = next((each for each in reversed(state.attempts) if each.claim), None)
    if last is None or last.claim is None or last.claim.format >= needed or state.finished:
        return older_python(host, python, needed)
    # A supervisor that has ended its attempt still has to restart it or queue the next.
    here = (state.attempt.token, state.attempt.restarts) == (last.token, last.restarts)
    has_left = not here and state.attempt.handle is not None
    # Where the Python cannot be asked whether it has been upgraded, its last claim stands.
    if has_left and (known := host.known_format(python)):
        return _too_old(python, known, needed)
    return f"its supervisor knows format {last.claim.format}; wait for its next allocation"
