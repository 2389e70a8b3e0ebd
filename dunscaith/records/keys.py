"""Records which job holds a `--key`. The last of the key's numbered claims counts."""

from dunscaith.records.numbered import Numbered, read_last, write_next
from dunscaith.records.record import Record
from dunscaith.records.root import Root


class KeyClaim(Numbered):
    """A job's claim to a key, written before the event that opens or reopens the job."""

    job: str
    event: int


def last_claim(root: Root, key: str) -> KeyClaim | None:
    return read_last(root.disk, root.paths.key(key), KeyClaim)


def claim(root: Root, key: str, after: KeyClaim | None, job: str, event: int) -> bool:
    """Take a key over from the claim that was read last. Return False if another job came first."""
    mine = KeyClaim(number=after.number + 1 if after else 1, job=job, event=event)
    return write_next(root.disk, root.paths.key(key), mine)


def member_key(group: str, number: int) -> str:
    """Return the key of a group's member, which lets racing passes open the member only once."""
    return f"{group}/{number}"


def member(root: Root, group: str, number: int) -> Record | None:
    """Return the record of a group's member, or None if the member has not been opened."""
    last = last_claim(root, member_key(group, number))
    record = root.record(last.job) if last else None
    return record if record and record.refresh().attempts else None
