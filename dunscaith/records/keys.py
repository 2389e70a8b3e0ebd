"""Who holds a `--key`: a numbered chain of claims, of which the last counts."""

from dunscaith.errors import RecordError
from dunscaith.policy.fact import Fact
from dunscaith.records.disk import publish
from dunscaith.records.record import encode
from dunscaith.records.root import Root


class KeyClaim(Fact):
    """Made before the event that opens or reopens the job, which it names."""

    number: int
    job: str
    event: int


def last_claim(root: Root, key: str) -> KeyClaim | None:
    directory = root.paths.key(key)
    number = max(map(int, filter(str.isdecimal, root.disk.names(directory))), default=0)
    found = None
    # A listing can be stale, so read on past its end.
    while data := root.disk.read(directory / str(max(number, 1))):
        found, number = data, max(number, 1) + 1
    try:
        return KeyClaim.model_validate_json(found) if found else None
    except ValueError:
        raise RecordError(f"{directory / str(number - 1)} is damaged") from None


def claim(root: Root, key: str, after: KeyClaim | None, job: str, event: int) -> bool:
    """Take the key over from the claim that was read last. False if another came first."""
    mine = KeyClaim(number=after.number + 1 if after else 1, job=job, event=event)
    root.disk.make_directory(root.paths.key(key))
    return publish(root.disk, root.paths.key(key) / str(mine.number), encode(mine))
