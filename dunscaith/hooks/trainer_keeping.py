"""Keeps the checkpoints of a job's trainings that share one `output_dir`.

Each would replace or rotate away those of the one before, which a later attempt needs. So those get
hard links in a directory beside them, which the supervisor deletes when the job has succeeded.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from dunscaith.hooks import attempt, checkpoints, files
from dunscaith.hooks.ledger import Entry, Ledger
from dunscaith.hooks.settings import Settings
from dunscaith.hooks.trainer_saves import PREFIX, STATE, is_resumable, read_note

# Bytes. Beyond this, a finished training is done again sooner than it fills the user's quota.
MOST_KEPT = 20 << 30


def make_room(directory: Path, own: Entry, settings: Settings) -> None:
    """Keep the other trainings' checkpoints, and put this one's back."""
    home = directory / f"_kept-{attempt.job_id()}"  # Trainer pushes no name with an underscore
    with suppress(OSError):
        for other in Ledger(settings).entries:
            if other.path != own.path:
                _keep(directory, other, home / other.path.stem)
        for kept, _ in checkpoints.numbered(home / own.path.stem, PREFIX):
            if read_note(target := directory / kept.name).call != own.token:
                shutil.rmtree(target, ignore_errors=True)
                kept.rename(target)
        shutil.rmtree(home / own.path.stem)


def hide_spare(directory: Path, own: Entry) -> None:
    """Move an ended training's spare out of the script's sight, for a later attempt alone."""
    place = directory / f"_kept-{attempt.job_id()}" / own.path.stem
    with suppress(OSError):
        for path, _ in checkpoints.numbered(directory, PREFIX):
            if (note := read_note(path)).spare and note.call == own.token:
                place.mkdir(parents=True, exist_ok=True)
                path.rename(place / path.name)


def best_of(checkpoint: Path) -> str | None:
    best: str | None = json.loads((checkpoint / STATE).read_bytes())["best_model_checkpoint"]
    return best


def _keep(directory: Path, entry: Entry, place: Path) -> None:
    """Link a training's last checkpoint and its best."""
    paths = (each.path for each in checkpoints.numbered(directory, PREFIX))
    theirs = [path for path in paths if read_note(path).call == entry.token]
    if place.exists() or not (last := next(filter(is_resumable, theirs), None)):
        return
    needed = [each for each in theirs if each.name in (last.name, Path(best_of(last) or "").name)]
    size = sum(
        file.stat().st_size for each in (place.parent, *needed) for file in files.under(each)
    )
    if size <= MOST_KEPT or not entry.finished:
        shutil.rmtree(draft := place.with_suffix(".tmp"), ignore_errors=True)
        for path in needed:
            shutil.copytree(path, draft / path.name, copy_function=os.link)
        draft.rename(place)
