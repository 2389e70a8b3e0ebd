"""Who holds a `--key`: a chain of claims."""

from dunscaith.records.chain import Link, add_link, last_link
from dunscaith.records.root import Root


class KeyClaim(Link):
    """Made before the event that opens or reopens the job, which it names."""

    job: str
    event: int


def last_claim(root: Root, key: str) -> KeyClaim | None:
    return last_link(root.disk, root.paths.key(key), KeyClaim)


def claim(root: Root, key: str, after: KeyClaim | None, job: str, event: int) -> bool:
    """Take the key over from the claim that was read last. False if another came first."""
    mine = KeyClaim(number=after.number + 1 if after else 1, job=job, event=event)
    return add_link(root.disk, root.paths.key(key), mine)
