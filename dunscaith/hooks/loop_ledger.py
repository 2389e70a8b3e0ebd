"""Keeps a plain loop's saves in the ledger, and ends a loop that is about to replace one unread.

Only the first rank does this. A file is recognised by its last bytes, where `torch.save` puts the
checksums, so it may be renamed or copied between the save and the load.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import io
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import asking, attempt, ledger, randomness, ranks, settings, traits
from dunscaith.hooks.ledger import Entry, Ledger
from dunscaith.hooks.tally import Tally
from dunscaith.hooks.traits import Traits
from dunscaith.hooks.wrapping import wrap

# So many of a file's last bytes make its signature, and so many signatures are remembered.
TAIL, MOST_SIGNATURES = 2048, 200
STARTS_OVER = (
    "this attempt has started over, though an earlier one saved step {step} in {path}. {remedy}. "
    "To start afresh, move that save away"
)
ADD_ARGUMENTS = (
    "Set resilience.resumeArgs to the arguments that make the program resume, as by `dunscaith "
    "resubmit {job} --set extensions.resilience.resumeArgs.-=ARGUMENT`"
)
CHECK_ARGUMENTS = "Check that resilience.resumeArgs reaches the program and makes it resume"

# The step of each of the job's own saves that this process has loaded.
loaded: list[int] = []
# It has loaded from a stream that may have been such a save, and it has called sys.exit to fail.
_may_have_loaded = _is_failing = False


class Saves:
    """One loop's entry in the ledger. `model` is a digest of its parameters' shapes."""

    def __init__(self, tally: Tally, model: str) -> None:
        self._tally, self._model = tally, model
        self._entry: Entry | None = None
        # The last save, until it has been seen whether the program renames it.
        self._unsettled = ""

    def open(self) -> None:
        """Take the loop's entry, unless it has one."""
        if self._entry or not (found := _settings()):
            return
        own = Traits(model=self._model, hints=traits.digest(randomness.own_seed()))
        if (earlier := (entries := Ledger(found)).find(own)) and earlier.finished:
            for save in earlier.saves.values():  # which may now be replaced
                save.pop("pattern", None)
        self._entry = entries.take(earlier, own)
        self._entry.kept["started"] = _first_arguments()[:1]
        self._entry.write()
        self._tally.rename(self._entry.path.stem)
        wrap(sys, "exit", _exit)
        atexit.register(self._finish_at_exit, os.getpid())

    def note(self, path: str, is_guarded: bool) -> None:
        self._tally.saved()
        self.settle()
        if not (entry := self._entry):
            return
        step, path, more = self._tally.last, os.path.abspath(path), {}
        if is_guarded:
            self._unsettled, earlier = path, entry.kept.get("signatures", [])
            entry.kept["signatures"] = [*earlier, (_signature(path), step)][-MOST_SIGNATURES:]
            more = {"inode": os.stat(path).st_ino, "pattern": _pattern(path, step)}
        # Until this save has been renamed too, the last one is where that went.
        if renamed := entry.saves.get(path, {}).get("renamed"):
            entry.saves[renamed] = entry.saves[path]
        entry.note_save(path, step, **more)

    def finish(self) -> None:
        self._tally.finish()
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
                self._entry.saves.pop(str(now), None)
                self._entry.write()

    def _finish_at_exit(self, owner: int) -> None:
        """Not every failure can be seen. But the command itself runs again only after one."""
        if owner == os.getpid() and (found := settings.read()):
            self.settle()
            has_failed = _is_failing or hasattr(sys, "last_value") or asking.has_stop_file()
            if not (has_failed or found.is_the_command()):
                self.finish()


def note_load(source: Any) -> None:
    """Note the step of what is about to be loaded, if the job has saved it."""
    global _may_have_loaded
    if not (steps := _known_steps()):
        return
    if isinstance(source, io.BytesIO):
        names = [_digest(source.getbuffer().nbytes, bytes(source.getbuffer()[-TAIL:]))]
    else:
        _may_have_loaded |= not isinstance(source, (str, os.PathLike, io.BufferedReader))
        path = os.path.abspath(path_of(source))
        names = [_signature(path), path, os.path.dirname(path)]
    loaded.extend([steps[name] for name in names if name and name in steps][:1])


def guard(path: str, running: Tally | None) -> None:
    """End a program that has not resumed, if it is about to replace an earlier attempt's save.

    A save of another step or at another time counts as replacing it, since old ones get deleted.
    """
    found, path = _settings(), os.path.abspath(path)
    if not (found and found.reruns and found.attempt > 1) or loaded or _may_have_loaded:
        return
    first, last = (running.first, running.last) if running else (0, 0)
    for entry in (each for each in Ledger(found).entries if not each.finished):
        saves = {
            now: save
            for now, save in entry.existing_saves().items()
            if save["attempt"] < found.attempt and "pattern" in save
        }
        at_risk = [
            save["step"]
            for now, save in saves.items()
            if path == now
            or save["pattern"] == _pattern(path, last)
            # A file that is to be renamed may have another name each time.
            or ("renamed" in save and _is_draft_of(path, now, entry, running))
        ]
        if at_risk and first < min(at_risk):
            newest = max(saves, key=lambda each: saves[each]["step"])
            remedy = (
                CHECK_ARGUMENTS if found.resume_args else ADD_ARGUMENTS.format(job=attempt.job_id())
            )
            reason = STARTS_OVER.format(step=saves[newest]["step"], path=newest, remedy=remedy)
            ledger.refuse_to_start_over(found, reason)


def add_resume_args(arguments: list[str]) -> None:
    """Add `resumeArgs` to a program that a shell has started, if it is the one that has saved."""
    if not (found := settings.read()) or arguments[-len(found.resume_args) :] == found.resume_args:
        return
    own, entries = Traits(), Ledger(found).entries
    for entry in entries:
        is_only = len(entries) == 1 and not entry.finished
        is_it = is_only or entry.traits.agree(own, "program")
        if is_it and entry.kept.get("started") == arguments[:1] and entry.existing_saves():
            sys.argv += found.resume_args
            return


def path_of(target: Any) -> str:
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    return os.fsdecode(name) if isinstance(name, (str, os.PathLike)) else ""


@functools.cache
def _known_steps() -> dict[str, int]:
    """Return the step of each of the job's saves, by its signature and by its path."""
    steps: dict[str, int] = {}
    for entry in Ledger(found).entries if (found := settings.read()) else ():
        steps |= dict(entry.kept.get("signatures", ()))
        steps |= {save.get("renamed", path): save["step"] for path, save in entry.saves.items()}
    return steps


def _is_draft_of(path: str, save: str, entry: Entry, running: Tally | None) -> bool:
    is_same_loop = running is not None and running.name == entry.path.stem
    return is_same_loop and os.path.dirname(path) == os.path.dirname(save)


def _pattern(path: str, step: int) -> str:
    """Return a path without its time, and without the step, which may be counted from 0."""
    numbers = "|".join(str(each) for each in (step - 1, step) if each > 1) or "#"
    directory, name = os.path.split(traits.without_time(path))
    return os.path.join(directory, re.sub(rf"(?<!\d)0*({numbers})(?!\d)", "#", name))


def _signature(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max((size := file.seek(0, os.SEEK_END)) - TAIL, 0))
        return _digest(size, file.read())
    return ""


def _digest(size: int, tail: bytes) -> str:
    return f"{size}-{hashlib.sha256(tail).hexdigest()[:16]}"


def _exit(leave: Any, code: Any = None) -> None:
    global _is_failing
    _is_failing = bool(code)
    leave(code)


def _settings() -> settings.Settings | None:
    return settings.read() if ranks.launched_rank() == 0 else None


def _first_arguments() -> list[str]:
    """Return sys.argv as it was when Python started, which `start.Finder` has kept."""
    finders = (each for each in sys.meta_path if type(each).__module__ == "sitecustomize")
    return next((each.arguments for each in finders if hasattr(each, "arguments")), sys.argv)
