"""Elects the one rank that rescues a step, through files beside the job's ledger.

The ranks can no longer talk to each other, and creating a file is atomic on every file system.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dunscaith.hooks import files
from dunscaith.hooks.settings import Settings

# Another rank takes over from one that has written nothing for so many seconds, so many times.
SILENCE, MOST_TERMS = 20, 3
POLL_INTERVAL = 0.1


class Election:
    def __init__(self, found: Settings, training: str) -> None:
        self._ledger, self._attempt, self._training = Path(found.ledger), found.attempt, training
        # The supervisor makes this directory before it starts the attempt.
        self._directory = self._ledger / f"rescues-{found.attempt}"

    def is_saved(self, step: int) -> bool:
        with suppress(OSError):
            return self._path(step, "saved").name in os.listdir(self._directory)
        return False

    def is_superseded(self) -> bool:
        names = (each.partition("rescues-")[2] for each in os.listdir(self._ledger))
        return any(int(each) > self._attempt for each in names if each.isdecimal())

    @contextmanager
    def held(self, step: int, stage: Path) -> Iterator[bool]:
        """Yield True to the rank that is to save, and False to the others once it has.

        If the block fails, another rank gets its turn. `stage` is where the elected rank writes.
        """
        for term in range(MOST_TERMS):
            if self.is_saved(step) or self.is_superseded():
                break
            try:
                self._path(step, term).touch(exist_ok=False)
            except FileExistsError:
                self._await(step, term, stage)
                continue
            try:
                yield True
                self._path(step, "saved").touch()
            finally:
                self._path(step, f"{term}-over").touch()
            return
        yield False

    def _await(self, step: int, term: int, stage: Path) -> None:
        written, since = -1, time.monotonic()
        while self._path(step, f"{term}-over").name not in os.listdir(self._directory):
            time.sleep(POLL_INTERVAL)
            if time.monotonic() - since > SILENCE:
                before, written, since = written, _size(stage), time.monotonic()
                if written == before:
                    return

    def _path(self, step: int, suffix: object) -> Path:
        return self._directory / f"{self._training}-{step}-{suffix}"


def _size(directory: Path) -> int:
    files.refresh(directory)
    with suppress(OSError):
        return sum(each.stat().st_size for each in files.under(directory))
    return 0
