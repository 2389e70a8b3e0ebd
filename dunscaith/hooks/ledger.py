"""Remembers a job's trainings and tracker runs, so that a later attempt finds each one again.

A script may train several times, skip what it has finished, or put the time into its directory's
name. So an entry is recognised by its traits, and by the order only where those agree. Each entry
is a file in the job's record, which one process writes. A job that has succeeded gets a new ledger.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from dunscaith.hooks import channel, files, ranks
from dunscaith.hooks.settings import Settings

TRAINING = "training"
# What differs between two starts of one program: dates, times, and the addresses of objects.
VOLATILE = re.compile(
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(_[\w.-]+)?|(?<!\d)1\d{9}(\.\d+)?(?!\d)|0x[0-9a-f]{8,}"
    r"|(?<!\d)(20)?\d\d[-_.]?(0\d|1[0-2])[-_.]?[0-3]\d[-_T/ .]\d\d[-_:.h]?\d\d([-_:.m]?\d\d)?"
    r"|(?<!\d)20\d\d[-_./]?(0\d|1[0-2])[-_./]?[0-3]\d(\d{4}|\d{6})?(?!\d)|\d\d[-:]\d\d[-:]\d\d"
)
LONGEST_TRAIT = 4000
# Each training reads all the entries, so there is a limit to them.
MOST_ENTRIES = 500


@dataclass
class Traits:
    """What tells one training, or one run, from another."""

    # Its directory or its name, and digests of its model and of its hyperparameters.
    place: str = ""
    model: str = ""
    settings: str = ""
    # These may differ between two starts of one training: a digest of its seed and of a little of
    # its data, and the program's arguments.
    hints: str = ""
    program: str = field(default_factory=lambda: " ".join(sys.argv)[:LONGEST_TRAIT])
    # The scheduler's id of the job, which a name may hold.
    job: str = ""

    def agree(self, other: Traits, *names: str) -> bool:
        return all(self._is_same(other, name) for name in names)

    def _is_same(self, other: Traits, name: str) -> bool:
        if name not in ("place", "program"):
            return bool(getattr(self, name) == getattr(other, name))
        texts = (VOLATILE.sub("#", getattr(each, name)) for each in (self, other))
        pairs = itertools.zip_longest(*(re.split(r"(\d+)", text) for text in texts))
        return all(a == b or (a, b) == (self.job, other.job) for a, b in pairs)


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
        traits.job, everything = self._settings.job, ("place", "model", "settings", "hints")
        found = [each for each in self._free() if each.traits.agree(traits, *everything, "program")]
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
        is_changed = due.edition != self._settings.edition
        needed = ("place", "model") if is_changed else ("place", "model", "settings")
        return due if due.traits.agree(traits, *needed) else None

    def take(self, entry: Entry | None, traits: Traits) -> Entry:
        """Give an entry to this process, or make a new one."""
        settings, traits.job = self._settings, self._settings.job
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


def digest(*values: object) -> str:
    text = VOLATILE.sub("#", repr(values))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def shapes(parameters: Iterable[Any]) -> str:
    """Return a digest of a model's shape. A lazy parameter has none yet."""
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return digest([() if is_lazy(each) else tuple(each.shape) for each in parameters])


def refuse_to_start_over(settings: Settings, reason: str) -> NoReturn:
    """End this process, and leave the mark that makes the job escalate with this reason."""
    for training in list(channel.trainings)[-1:]:
        training["refused"] = not training.get("finished")
        channel.show()
    if ranks.is_first():
        channel.say(reason)
        with suppress(OSError):
            Path(settings.started_over).write_text(reason, errors="replace")
    raise SystemExit(1)
