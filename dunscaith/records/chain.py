"""A directory of numbered files, of which the last counts. Each is made once, by a link."""

from pathlib import Path
from typing import TypeVar

from dunscaith.errors import RecordError
from dunscaith.policy.fact import Stored
from dunscaith.records.disk import Disk, publish
from dunscaith.records.format import encode


class Link(Stored):
    number: int


L = TypeVar("L", bound=Link)


def last_link(disk: Disk, directory: Path, kind: type[L], known: int = 0) -> L | None:
    """`known` is the number of a link that has been read, which saves listing the directory."""
    number = known or max(map(int, filter(str.isdecimal, disk.names(directory))), default=0)
    found = None
    # A listing can be stale, so read on past its end.
    while data := disk.read(directory / str(max(number, 1))):
        found, number = data, max(number, 1) + 1
    try:
        return kind.model_validate_json(found) if found else None
    except ValueError:
        raise RecordError(f"{directory / str(number - 1)} is damaged") from None


def add_link(disk: Disk, directory: Path, link: Link) -> bool:
    """False if another came first."""
    disk.make_directory(directory)
    return publish(disk, directory / str(link.number), encode(link))
