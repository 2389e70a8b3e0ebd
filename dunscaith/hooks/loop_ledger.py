"""Keeps a plain loop's saves in the ledger, and ends a loop that starts over after one.

Only the first rank does this. A file is recognised by its last bytes, where `torch.save` puts the
checksums, so it may be renamed or copied between the save and the load.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import attempt, ledger, randomness, ranks, settings
from dunscaith.hooks.ledger import Entry, Ledger, Traits
from dunscaith.hooks.tally import Tally

# So many of a file's last bytes make its signature, and so many loads are remembered.
TAIL, MOST_LOADS = 2048, 100
STARTS_OVER = (
    "this attempt has started over, though an earlier one saved step {step} in {path}. {remedy}. "
    "To start afresh, move that save away"
)
ADD_ARGUMENTS = (
    "Set resilience.resumeArgs to the arguments that make the program resume, as by `dunscaith "
    "resubmit {job} --set extensions.resilience.resumeArgs.-=ARGUMENT`"
)
CHECK_ARGUMENTS = "Check that resilience.resumeArgs reaches the program and makes it resume"

# The signature and the path of each checkpoint that this process has loaded, both "" for a stream.
loaded: list[tuple[str, str]] = []


class Saves:
    """One loop's entry in the ledger. `model` is a digest of its parameters' shapes."""

    def __init__(self, tally: Tally, model: str) -> None:
        self._tally, self._model = tally, model
        self._entry: Entry | None = None
        # The last save, until it has been seen whether the program renames it.
        self._unsettled = ""

    def open(self) -> Entry | None:
        """Take the loop's entry, but end the program if it has begun the same training anew."""
        if self._entry or not (found := _settings()):
            return self._entry
        entries, arguments = Ledger(found), _without(sys.argv, found.resume_args)
        traits = Traits(model=self._model, hints=ledger.digest(randomness.own_seed()))
        traits.program = " ".join(arguments)[: ledger.LONGEST_TRAIT]
        if (exact := entries.exact(traits)) and exact.is_last and not exact.finished:
            _refuse_unless_resumed(found, _guarded(exact, found), self._tally.first)
        self._entry = entries.take(entries.find(traits), traits)
        self._entry.kept["arguments"] = _without(_first_arguments(), found.resume_args)
        self._entry.write()
        self._tally.rename(self._entry.path.stem)
        atexit.register(self.settle)
        return self._entry

    def note(self, path: str, is_guarded: bool) -> None:
        self._tally.saved()
        self.settle()
        if not (entry := self._entry):
            return
        if is_guarded:
            self._unsettled, inode = os.path.abspath(path), os.stat(path).st_ino
            entry.note_save(path, self._tally.last, signature=_signature(path), inode=inode)
        else:
            entry.note_save(path, self._tally.last)

    def finish(self) -> None:
        if self._entry:
            self.settle()
            self._entry.finished = True
            self._entry.write()

    def settle(self) -> None:
        """Find where the last save is now, if the program has renamed it or its directory."""
        if not (self._unsettled and self._entry):
            return
        path, self._unsettled = Path(self._unsettled), ""
        save = self._entry.saves[str(path)]
        with suppress(OSError):
            if path.exists():
                return
            near = path.parent.glob("*") if path.parent.exists() else path.parents[1].glob("*/*")
            if now := next((each for each in near if each.lstat().st_ino == save["inode"]), None):
                save["renamed"] = str(now)
                self._entry.write()


def note_load(path: str) -> None:
    loaded.append((_signature(path), os.path.abspath(path)) if path else ("", ""))
    del loaded[:-MOST_LOADS]


def loaded_step() -> int:
    """Return the step of the last of the job's own saves that this process has loaded, or 0."""
    if not (loaded and (found := settings.read())):
        return 0
    # A save with no signature may be a directory.
    saves = (each for entry in Ledger(found).entries for each in entry.saves.items())
    steps = {save.get("signature", path): save["step"] for path, save in saves}
    names = (name for mark, path in reversed(loaded) for name in (mark, os.path.dirname(path)))
    return int(next((steps[name] for name in names if name in steps), 0))


def guard(path: str, first: int) -> None:
    """End a program that has not resumed, if it is about to replace an earlier attempt's save."""
    found, path = _settings(), os.path.abspath(path)
    if not (found and found.attempt > 1):
        return
    for entry in (each for each in Ledger(found).entries[-1:] if not each.finished):
        at_risk = {
            now: save
            for now, save in _guarded(entry, found).items()
            # A file that is to be renamed may have another name each time.
            if now == path
            or save is entry.saves.get(path)
            or ("renamed" in save and os.path.dirname(now) == os.path.dirname(path))
        }
        _refuse_unless_resumed(found, at_risk, first)


def add_resume_args(arguments: list[str]) -> None:
    """Add `resumeArgs` to a program that a shell has started, if it is the one that has saved."""
    if not (found := settings.read()) or _without(arguments, found.resume_args) != arguments:
        return
    own, entries = Traits(program=" ".join(arguments), job=found.job), Ledger(found).entries
    for entry in (each for each in entries if each.existing_saves()):
        theirs = Traits(program=" ".join(entry.kept.get("arguments", ())), job=entry.traits.job)
        is_changed = len(entries) == 1 and entry.edition != found.edition
        if is_changed or theirs.agree(own, "program"):
            sys.argv += found.resume_args
            return


def _guarded(entry: Entry, found: settings.Settings) -> dict[str, dict[str, Any]]:
    """Return the saves of earlier attempts whose load would have been seen."""
    saves = entry.existing_saves().items()
    return {k: v for k, v in saves if v["attempt"] < found.attempt and "signature" in v}


def _refuse_unless_resumed(found: settings.Settings, saves: Mapping[str, Any], first: int) -> None:
    """A load from a stream may have been of one of these saves, so it is taken to have been."""
    if not (saves and found.reruns) or ("", "") in loaded or loaded_step():
        return
    if first < min(each["step"] for each in saves.values()):
        path = max(saves, key=lambda each: saves[each]["step"])
        remedy = (
            CHECK_ARGUMENTS if found.resume_args else ADD_ARGUMENTS.format(job=attempt.job_id())
        )
        reason = STARTS_OVER.format(step=saves[path]["step"], path=path, remedy=remedy)
        ledger.refuse_to_start_over(found, reason)


def _signature(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max((size := file.seek(0, os.SEEK_END)) - TAIL, 0))
        return f"{size}-{hashlib.sha256(file.read()).hexdigest()[:16]}"
    return ""


def _settings() -> settings.Settings | None:
    return settings.read() if ranks.launched_rank() == 0 else None


def _without(arguments: list[str], added: list[str]) -> list[str]:
    return arguments[: -len(added)] if added and arguments[-len(added) :] == added else arguments


def _first_arguments() -> list[str]:
    """Return sys.argv as it was when Python started, which `start.Finder` has kept."""
    finders = (each for each in sys.meta_path if type(each).__module__ == "sitecustomize")
    return next((each.arguments for each in finders if hasattr(each, "arguments")), sys.argv)
