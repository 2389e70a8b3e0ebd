"""Lets a user's jobs on one node take turns at prepareNode and cleanUpNode.

The process that waits to run a job's cleanUpNode keeps notes in a file in memory, which the others
find through /proc. So the notes go when that process goes, hold no secret on any disk, and are
seen even where each job has a /tmp of its own.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile

from dunscaith.node import processes, shell_paths
from dunscaith.node.protocol import CLEAN_UP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

NOTES = "dunscaith-notes"
# A lock is held for milliseconds. One that stays for this many seconds is not of our making.
LOCK_PATIENCE = 10
LOCK_RETRY = 0.02


class Notes:
    """One job's notes: lines of JSON, of which later ones replace the keys of earlier ones.

    `owner` names the allocation, `node` its node, and `names` the paths in its lines and command.
    `preparing` has the prepareNode that runs now, and `prepared` the fingerprint of one that has.
    `cleanUps` are its own and those that other jobs have left to it, and run once it is `leaving`.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.values: Json = {"names": [], "cleanUps": []}
        self.read()

    def read(self) -> None:
        with suppress(OSError, ValueError), open(self._path) as file:
            for line in file:
                self.values |= json.loads(line)

    def write(self, **values: object) -> bool:
        """Return False if the notes have gone with their process."""
        self.values |= values
        try:
            with open(self._path, "a") as file:
                file.write(f"{json.dumps(values)}\n")
        except OSError:
            return False
        return True

    def is_harmed_by(self, clean_up: Json) -> bool:
        """Tell whether another job's clean-up may remove something that this job uses."""
        paths = clean_up.get("paths") or shell_paths.changeable(clean_up["names"])
        return shell_paths.is_within(self.values["names"], paths) or any(
            own["removals"] == clean_up["removals"] != ""
            or shell_paths.is_within(paths, shell_paths.changeable(own["names"]))
            for own in self.values["cleanUps"]
        )


class Tenant:
    """One allocation's standing on a node, as the process of one of its stages sees it."""

    def __init__(self, owner: str, node: str, stage: list[str], variables: dict[str, str]) -> None:
        self._owner, self._node, self._variables = owner, node, variables
        self._text = shell_paths.expand(stage, variables)
        self._names = shell_paths.used_paths(self._text, variables)
        own = (each for each in _find_notes(node) if each.values["owner"] == owner)
        self._notes = next((each for each in own if not each.values.get("leaving")), _new_notes())

    def arrive(self, uses: list[str], clean_up: Json) -> None:
        """Make the job known to its neighbours. `clean_up` has all that is needed to run that."""
        own = clean_up | self._describe(clean_up["lines"])
        names = self._names + shell_paths.used_paths(
            shell_paths.expand(uses, self._variables), self._variables
        )
        with _locked(self._node):
            self._notes = _new_notes()
            self._notes.write(owner=self._owner, node=self._node, names=names, cleanUps=[own])

    def is_being_cleaned(self) -> bool:
        """Tell whether a neighbour is removing files that this job is going to use."""
        leaving = (each for each in self._neighbours() if each.values.get("leaving"))
        return any(map(self._notes.is_harmed_by, _clean_ups(leaving)))

    def begin_preparing(self) -> bool | None:
        """Return whether prepareNode has to run, or None while a neighbour is in its way."""
        notes, names = self._notes, self._names
        with _locked(self._node):
            notes.read()
            if not set(names) <= set(notes.values["names"]):
                notes.write(names=notes.values["names"] + names)
            staying = [each for each in self._neighbours() if not each.values.get("leaving")]
            preparing = [each for each in staying if each.values.get("preparing")]
            if (
                self.is_being_cleaned()
                or any(each.values["preparing"] == self._text for each in preparing)
                or any(map(notes.is_harmed_by, _clean_ups(preparing)))
            ):
                return None
            mark = shell_paths.fingerprint(self._text)
            if mark and any(each.values.get("prepared") == mark for each in staying):
                notes.write(prepared=mark)
                return False
            notes.write(preparing=self._text)
            return True

    def end_preparing(self, has_succeeded: bool) -> None:
        mark = shell_paths.fingerprint(self._text) if has_succeeded else None
        with _locked(self._node):
            self._notes.write(preparing=None, prepared=mark)

    def harmless_start(self, clean_up: list[str]) -> list[str]:
        """Return the first lines that harm no neighbour, such as those that copy results out."""
        neighbours = self._neighbours()

        def is_harmless(line: str) -> bool:
            part = self._describe([line]) | {"removals": ""}
            return shell_paths.stands_alone(line) and not any(
                n.is_harmed_by(part) for n in neighbours
            )

        return list(takewhile(is_harmless, clean_up)) if neighbours else []

    def leave(self, rest: list[str]) -> list[Json]:
        """Leave each clean-up to a neighbour that it would harm, and return the others to run.

        `rest` has those of the job's own lines that are still to run.
        """
        with _locked(self._node):
            self._notes.read()
            own, *inherited = self._notes.values["cleanUps"]
            own = own | self._describe(rest) | {"lines": rest}
            duties = [own | {"fingerprint": (mark := shell_paths.fingerprint(own["text"]))}]
            duties += [each for each in inherited if not mark or each["fingerprint"] != mark]
            staying = [each for each in self._neighbours() if not each.values.get("leaving")]
            kept = [
                each | {"paths": shell_paths.changeable(each["names"])}
                for each in duties
                if not any(_bequeath(each, neighbour) for neighbour in staying)
            ]
            self._notes.write(leaving=True, cleanUps=kept)
        return kept

    def end_cleaning(self) -> None:
        self._notes.write(node=None)

    def _describe(self, clean_up: list[str]) -> Json:
        text = shell_paths.expand(clean_up, self._variables)
        commands, names = shell_paths.removals(text, self._variables)
        return {"text": text, "removals": commands, "names": names}

    def _neighbours(self) -> list[Notes]:
        return [each for each in _find_notes(self._node) if each.values["owner"] != self._owner]


def _clean_ups(neighbours: Iterable[Notes]) -> Iterator[Json]:
    return (clean_up for each in neighbours for clean_up in each.values["cleanUps"])


def _bequeath(clean_up: Json, heir: Notes) -> bool:
    return heir.is_harmed_by(clean_up) and heir.write(cleanUps=[*heir.values["cleanUps"], clean_up])


def _new_notes() -> Notes:
    """Make notes in a file that has no name. Many builds of Python lack memfd_create."""
    path = f"/dev/shm/{NOTES}-{os.urandom(8).hex()}"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
    except OSError:
        return Notes(os.devnull)  # no neighbour sees the job, which still cleans up
    return Notes(f"/proc/self/fd/{descriptor}")


def _find_notes(node: str) -> list[Notes]:
    """Read the notes of each of this user's jobs on the node."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if f"/{CLEAN_UP}-" in processes.about(pid, "cmdline"):
            with suppress(OSError):
                for name in (f"fd/{each}" for each in os.listdir(f"/proc/{pid}/fd")):
                    is_mine = os.stat(f"/proc/{pid}").st_uid == os.getuid()
                    if is_mine and f"/{NOTES}-" in processes.link(pid, name):
                        found.append(Notes(f"/proc/{pid}/{name}"))
    return [each for each in found if each.values.get("node") == node]


@contextmanager
def _locked(node: str) -> Iterator[None]:
    """Keep this user's other jobs from the notes. An abstract socket's name is the lock."""
    limit = time.monotonic() + LOCK_PATIENCE
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < limit:
            with suppress(OSError):
                lock.bind(f"\0{NOTES}-{os.getuid()}-{node}"[:100])
                break
            time.sleep(LOCK_RETRY)
        yield
