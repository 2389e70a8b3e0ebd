"""Keeps one user's jobs on a node from spoiling each other's prepareNode and cleanUpNode.

Those other jobs are a job's *neighbours*. The process that waits to run a job's cleanUpNode keeps
notes in an unlinked file in memory, which the neighbours find through /proc. So the notes vanish
with that process, put no secret on any disk, and are seen even where each job has a /tmp of its
own.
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
LOCK_TIMEOUT = 10
LOCK_RETRY_INTERVAL = 0.02


class Notes:
    """One job's notes: lines of JSON, of which later ones replace the keys of earlier ones.

    owner      the allocation
    node       the node's name, or None when the clean-up has finished
    names      the paths in the job's lines and command
    preparing  the text of the prepareNode that is running
    prepared   the fingerprint of the prepareNode that has succeeded
    cleanUps   the job's own clean-up, and then those that neighbours have handed over
    leaving    whether the clean-ups have begun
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
        """Append values, and return False if the notes have vanished with their process."""
        self.values |= values
        try:
            with open(self._path, "a") as file:
                file.write(f"{json.dumps(values)}\n")
        except OSError:
            return False
        return True

    def is_harmed_by(self, clean_up: Json) -> bool:
        """Return whether another job's clean-up may remove something that this job uses."""
        paths = clean_up.get("paths") or shell_paths.changeable(clean_up["names"])
        return shell_paths.is_within(self.values["names"], paths) or any(
            own["removals"] == clean_up["removals"] != ""
            or shell_paths.is_within(paths, shell_paths.changeable(own["names"]))
            for own in self.values["cleanUps"]
        )


class NodeShare:
    """One allocation's use of a node, as its prepareNode or cleanUpNode process sees it."""

    def __init__(self, owner: str, node: str, stage: list[str], variables: dict[str, str]) -> None:
        self._owner, self._node, self._variables = owner, node, variables
        self._text = shell_paths.expand(stage, variables)
        self._names = shell_paths.used_paths(self._text, variables)
        own = (each for each in _find_notes(node) if each.values["owner"] == owner)
        self._notes = next((each for each in own if not each.values.get("leaving")), _new_notes())

    def arrive(self, uses: list[str], clean_up: Json) -> None:
        """Publish the job's notes, with the paths in `uses` and all that its clean-up needs."""
        own = clean_up | self._describe(clean_up["lines"])
        names = self._names + shell_paths.used_paths(
            shell_paths.expand(uses, self._variables), self._variables
        )
        with _locked(self._node):
            self._notes = _new_notes()
            self._notes.write(owner=self._owner, node=self._node, names=names, cleanUps=[own])

    def is_being_cleaned(self) -> bool:
        """Return whether a neighbour is removing files that this job is going to use."""
        leaving = (each for each in self._neighbours() if each.values.get("leaving"))
        return any(map(self._notes.is_harmed_by, _clean_ups(leaving)))

    def begin_preparing(self) -> bool | None:
        """Return True, and tell the neighbours, if this job is to run its prepareNode now.

        Return False if a neighbour has already run the same lines, and None if this job must wait
        for a neighbour and ask again.
        """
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
            fingerprint = shell_paths.fingerprint(self._text)
            if fingerprint and any(each.values.get("prepared") == fingerprint for each in staying):
                notes.write(prepared=fingerprint)
                return False
            notes.write(preparing=self._text)
            return True

    def end_preparing(self, has_succeeded: bool) -> None:
        fingerprint = shell_paths.fingerprint(self._text) if has_succeeded else None
        with _locked(self._node):
            self._notes.write(preparing=None, prepared=fingerprint)

    def harmless_lines(self, clean_up: list[str]) -> list[str]:
        """Return the leading lines of a clean-up that harm no neighbour, and so can run at once.

        Lines that copy results out are an example. Return [] if the job has no neighbour.
        """
        neighbours = self._neighbours()

        def is_harmless(line: str) -> bool:
            part = self._describe([line]) | {"removals": ""}
            return shell_paths.stands_alone(line) and not any(
                n.is_harmed_by(part) for n in neighbours
            )

        return list(takewhile(is_harmless, clean_up)) if neighbours else []

    def leave(self, rest: list[str]) -> list[Json]:
        """Hand each clean-up over to a neighbour that it would harm, and return the others to run.

        `rest` has those of the job's own lines that are still to run.
        """
        with _locked(self._node):
            self._notes.read()
            own, *inherited = self._notes.values["cleanUps"]
            own = own | self._describe(rest) | {"lines": rest}
            clean_ups = [
                own | {"fingerprint": (fingerprint := shell_paths.fingerprint(own["text"]))}
            ]
            clean_ups += [
                each for each in inherited if not fingerprint or each["fingerprint"] != fingerprint
            ]
            staying = [each for each in self._neighbours() if not each.values.get("leaving")]
            kept = [
                each | {"paths": shell_paths.changeable(each["names"])}
                for each in clean_ups
                if not any(_hand_over(each, neighbour) for neighbour in staying)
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


def _hand_over(clean_up: Json, neighbour: Notes) -> bool:
    """Give a clean-up to a neighbour if it would harm that job, and return whether it did."""
    return neighbour.is_harmed_by(clean_up) and neighbour.write(
        cleanUps=[*neighbour.values["cleanUps"], clean_up]
    )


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
        if f"/{CLEAN_UP}-" in processes.read(pid, "cmdline"):
            with suppress(OSError):
                for name in (f"fd/{each}" for each in os.listdir(f"/proc/{pid}/fd")):
                    is_mine = os.stat(f"/proc/{pid}").st_uid == os.getuid()
                    if is_mine and f"/{NOTES}-" in processes.readlink(pid, name):
                        found.append(Notes(f"/proc/{pid}/{name}"))
    return [each for each in found if each.values.get("node") == node]


@contextmanager
def _locked(node: str) -> Iterator[None]:
    """Lock the notes against this user's other jobs, by binding an abstract socket's name."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with suppress(OSError):
                lock.bind(f"\0{NOTES}-{os.getuid()}-{node}"[:100])
                break
            time.sleep(LOCK_RETRY_INTERVAL)
        yield
