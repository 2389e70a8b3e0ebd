"""A directory of numbered files, of which the last counts. A hard link makes each only once."""

from pathlib import Path
from typing import TypeVar

from dunscaith.errors import RecordError
from dunscaith.policy.fact import Stored
from dunscaith.records.disk import Disk, publish
from dunscaith.records.format import encode


class Numbered(Stored):
    number: int


N = TypeVar("N", bound=Numbered)


def read_last(disk: Disk, directory: Path, kind: type[N], known: int = 0) -> N | None:
    """Read the file with the highest number. A number that is `known` to exist saves a listing."""
    number = known or max(map(int, filter(str.isdecimal, disk.names(directory))), default=0)
    found = None
    # A listing can be stale, so read on past its end.
    while data := disk.read(directory / str(max(number, 1))):
        found, number = data, max(number, 1) + 1
    try:
        return kind.model_validate_json(found) if found else None
    except ValueError:
        raise RecordError(f"{directory / str(number - 1)} is damaged") from None


def write_next(disk: Disk, directory: Path, entry: Numbered) -> bool:
    """Write an entry under its number. Return False if another writer took that number first."""
    disk.make_directory(directory)
    return publish(disk, directory / str(entry.number), encode(entry))
