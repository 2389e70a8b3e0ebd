"""Who holds a `--key`: the last of its numbered claims."""

from dunscaith.records.numbered import Numbered, read_last, write_next
from dunscaith.records.record import Record
from dunscaith.records.root import Root


class KeyClaim(Numbered):
    """Made before the event that opens or reopens the job, which it names."""

    job: str
    event: int


def last_claim(root: Root, key: str) -> KeyClaim | None:
    return read_last(root.disk, root.paths.key(key), KeyClaim)


def claim(root: Root, key: str, after: KeyClaim | None, job: str, event: int) -> bool:
    """Take the key over from the claim that was read last. False if another came first."""
    mine = KeyClaim(number=after.number + 1 if after else 1, job=job, event=event)
    return write_next(root.disk, root.paths.key(key), mine)


def member_key(group: str, number: int) -> str:
    """A group's member is the job that holds this key, so racing passes open it only once."""
    return f"{group}/{number}"


def member(root: Root, group: str, number: int) -> Record | None:
    """Its record, once that has been opened."""
    last = last_claim(root, member_key(group, number))
    record = root.record(last.job) if last else None
    return record if record and record.refresh().attempts else None
