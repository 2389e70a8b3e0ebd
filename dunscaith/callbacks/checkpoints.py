"""Numbered checkpoints for a loop of your own, which a kill cannot leave half written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dunscaith.callbacks import files, ranks, siblings

SEAL = ".whole"


class Checkpoint(NamedTuple):
    path: Path
    step: int


@contextmanager
def saving(directory: str | os.PathLike[str], step: int) -> Iterator[Path]:
    """Gives an empty directory, which becomes `directory/step-N` once all ranks have left the
    block. Every rank must enter it."""
    target = Path(directory, f"step-{step}")
    staged = target.parent / files.STAGE / target.name
    siblings.claim(target.parent)
    if ranks.is_first():
        files.clear_stage(target.parent)
        staged.mkdir(parents=True)
    ranks.wait_for_all()
    yield staged
    ranks.wait_for_all()
    if ranks.is_first():
        if target.exists() and not (target / SEAL).exists():
            files.set_aside(target)
        (staged / SEAL).touch()
        files.publish(staged, target)
    ranks.wait_for_all()


def last_checkpoint(directory: str | os.PathLike[str]) -> Checkpoint | None:
    """The highest step that `saving` has completed there."""
    siblings.refuse_shared(Path(directory))
    sealed = (each for each in numbered(Path(directory), "step") if (each.path / SEAL).exists())
    return next(sealed, None)


def numbered(directory: Path, prefix: str) -> list[Checkpoint]:
    """The highest first."""
    names = os.listdir(directory) if directory.exists() else []
    matches = filter(None, (re.fullmatch(rf"{prefix}-(\d+)", name) for name in names))
    found = (Checkpoint(directory / match[0], int(match[1])) for match in matches)
    return sorted((each for each in found if each.path.is_dir()), key=lambda each: -each.step)
