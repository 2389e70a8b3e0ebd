"""Remembers a job's trainings and tracker runs, so that a later attempt finds each one again.

A script may train several times, skip what it has finished, or put the time into its directory's
name. So an entry is recognised by its traits, and by the order only where those agree. Each entry
is a file in the job's record, which one process writes. A job that has succeeded gets a new ledger.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from dunscaith.hooks import attempt, channel, files, ranks
from dunscaith.hooks.settings import Settings
from dunscaith.hooks.traits import Traits

TRAINING = "training"
# Each training reads all the entries, so there is a limit to them.
MOST_ENTRIES = 500


@dataclass
class Entry:
    path: Path
    traits: Traits
    # Who had it last: the attempt, the job's edition, and the host and the process.
    attempt: int = 0
    edition: str = ""
    holder: tuple[str, int] = ("", 0)
    finished: bool = False
    # For each path that it has saved to: the step, the attempt, and what else its saver keeps.
    saves: dict[str, dict[str, Any]] = field(default_factory=dict)
    # What its user wants to know in the next attempt.
    kept: dict[str, Any] = field(default_factory=dict)
    # Not stored: whether an earlier start has had it, and whether no entry was made after it.
    is_old: bool = False
    is_last: bool = True

    @property
    def token(self) -> str:
        """A name that no other entry of any job has."""
        return f"{self.path.parents[2].name}-{self.path.parent.name}-{self.path.stem}"

    @property
    def has_died(self) -> bool:
        """Whether its process has ended without finishing it, which only a framework's shows."""
        (host, pid), is_framework = self.holder, self.traits.place and self.traits.model
        is_gone = host == os.uname().nodename and not os.path.exists(f"/proc/{pid}")
        return bool(is_framework and is_gone and not self.finished)

    def write(self) -> None:
        """Store the entry. Training goes on if the record root is full or away."""
        stored = {k: v for k, v in asdict(self).items() if k not in ("path", "is_old", "is_last")}
        with suppress(OSError):
            draft = self.path.with_name(f".{self.path.name}")
            draft.write_text(json.dumps(stored))
            files.replace(draft, self.path)

    def note_save(self, path: str, step: int, **more: Any) -> None:
        """Add a save. Of a long series, only the first and the last saves are remembered."""
        self.saves.pop(path := path if "://" in path else os.path.abspath(path), None)
        self.saves[path] = {"step": step, "attempt": self.attempt, **more}
        for old in list(self.saves)[20:-20]:
            del self.saves[old]
        self.write()

    def existing_saves(self) -> dict[str, dict[str, Any]]:
        """Return the saves that are still there, by the path that each has now."""
        found = {each.get("renamed", path): each for path, each in self.saves.items()}
        for directory in {Path(path).parent for path in found}:
            files.refresh(directory)
        return {path: each for path, each in found.items() if os.path.exists(path)}


class Ledger:
    """The entries of one kind, in the order in which they were made."""

    def __init__(self, settings: Settings, kind: str = TRAINING) -> None:
        self._settings, self._kind, self._directory = settings, kind, Path(settings.ledger)
        names = (re.fullmatch(rf"{kind}-(\d+)\.json", each) for each in os.listdir(self._directory))
        numbers = sorted(int(name[1]) for name in names if name)
        if len(numbers) > MOST_ENTRIES:
            raise channel.UnsupportedError(f"the job has had more than {MOST_ENTRIES} of them")
        self._next = max(numbers, default=0) + 1
        self.entries = list(filter(None, map(self._read, numbers)))
        for entry in self.entries[:-1]:
            entry.is_last = False

    def exact(self, traits: Traits) -> Entry | None:
        """Find the first free entry with all these traits, and if possible with the same dates."""
        names = ("place", "model", "settings", "hints", "program", "size", "rows")
        found = [each for each in self._free() if each.traits.agree(traits, *names)]
        literal = (e for e in found if e.traits.place == traits.place)
        literal = (e for e in literal if e.traits.program == traits.program)
        return next(literal, next(iter(found), None))

    def next_unfinished(self) -> Entry | None:
        """Return the entry that is due if the script does what it did before, unless it is over."""
        entry = next(iter(self._free()), None)
        return entry if entry and not entry.finished else None

    def find(self, traits: Traits) -> Entry | None:
        """Find the training that one with these traits goes on with."""
        if exact := self.exact(traits):
            return exact
        if not (due := self.next_unfinished()) or due.attempt == self._settings.attempt:
            return None
        is_same = due.traits.agree(traits, "settings") and due.traits.may_have_data_of(traits)
        is_changed = due.edition != self._settings.edition
        return (
            due if due.traits.agree(traits, "place", "model") and (is_same or is_changed) else None
        )

    def take(self, entry: Entry | None, traits: Traits) -> Entry:
        """Give an entry to this process, or make a new one."""
        settings = self._settings
        entry = entry or Entry(self._reserve(), traits)
        entry.traits, entry.attempt, entry.edition = traits, settings.attempt, settings.edition
        entry.holder, entry.finished = (os.uname().nodename, os.getpid()), False
        entry.write()
        return entry

    def _free(self) -> list[Entry]:
        """List the entries that no start in this attempt has had, or whose training has died."""
        attempt = self._settings.attempt
        return [each for each in self.entries if each.attempt < attempt or each.has_died]

    def _reserve(self) -> Path:
        for number in itertools.count(self._next):
            try:
                self._path(number).touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError:
                pass
            break
        return self._path(number)

    def _path(self, number: int) -> Path:
        return self._directory / f"{self._kind}-{number}.json"

    def _read(self, number: int) -> Entry | None:
        """Read an entry, or return None if its number is only reserved."""
        if not (text := self._path(number).read_text()):
            return None
        stored = json.loads(text)
        traits = Traits(**stored.pop("traits"))
        return Entry(self._path(number), traits, **stored, is_old=True)


def refuse_to_start_over(settings: Settings, reason: str, together: bool = False) -> NoReturn:
    """End this process, and leave the mark that makes the job escalate with this reason."""
    for training in list(channel.trainings)[-1:]:
        training["refused"] = not training.get("finished")
        channel.show()
    if ranks.is_first():
        channel.say(reason)
        with suppress(OSError):
            Path(settings.started_over).write_text(reason, errors="replace")
    if together:
        ranks.wait_for_all()
    attempt.die(1)
