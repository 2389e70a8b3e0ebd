"""Raises a job's format, so that an event which is new in that format can be recorded."""

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError
from dunscaith.records.events import Event, FormatRaised
from dunscaith.records.format import format_of
from dunscaith.records.record import Record


def append(host: Host, record: Record, event: Event) -> bool:
    """As `Record.append`. Raises if a release that has to go on with the job could not."""
    return raise_format(host, record, event) and record.append(event)


def raise_format(host: Host, record: Record, event: Event) -> bool:
    """As far as this event needs. False if another event came first."""
    needed = format_of(event)
    if needed <= record.format:
        return True
    if obstacle := _older_supervisor(record, needed) or older_python(
        host, record.job.python, needed
    ):
        raise DunscaithError(f"job {record.id} would need format {needed}, and {obstacle}")
    return record.append(FormatRaised(format=needed))


def older_python(host: Host, python: str, needed: int) -> str | None:
    if needed > 1 and (known := host.known_format(python)) < needed:
        return f"the dunscaith of {python} knows format {known}; upgrade that one too"
    return None


def _older_supervisor(record: Record, needed: int) -> str | None:
    """One that has ended its attempt still has to restart it or queue the next."""
    state = record.state
    last = next((each for each in reversed(state.attempts) if each.claim), None)
    if last is None or last.claim is None or last.claim.format >= needed or state.finished:
        return None
    here = (state.attempt.token, state.attempt.restarts) == (last.token, last.restarts)
    if here or state.attempt.handle is None:
        return f"its supervisor knows format {last.claim.format}; wait for its next allocation"
    return None
