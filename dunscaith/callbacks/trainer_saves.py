"""Trainer's `checkpoint-N` directories: only a whole one gets that name, or is resumed."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from transformers import trainer_utils

from dunscaith.callbacks import files, ranks, siblings
from dunscaith.callbacks.attempt import say
from dunscaith.callbacks.checkpoints import numbered
from dunscaith.callbacks.wrapping import replaced

PREFIX, STATE = "checkpoint", "trainer_state.json"


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """As `get_last_checkpoint`, but only a whole one, and the directory need not exist."""
    paths = (each.path for each in numbered(Path(output_dir), PREFIX))
    return next((str(path) for path in paths if _is_whole(path)), None)


def resume_point(args: Any, wanted: Any) -> Any:
    """What `resume_from_checkpoint` becomes. Sets aside all that is newer than the last whole."""
    siblings.refuse_shared(Path(args.output_dir))
    paths = (each.path for each in numbered(Path(args.output_dir), PREFIX))
    torn = list(takewhile(lambda path: not _is_whole(path), paths))
    if wanted is True or (wanted and Path(wanted).resolve() in [path.resolve() for path in torn]):
        wanted = last_checkpoint(args.output_dir)
        if not wanted and ranks.is_first():
            say(f"{args.output_dir} has no whole checkpoint, so training starts afresh")
    ranks.wait_for_all()
    for path in torn if args.should_save else ():
        with suppress(FileNotFoundError):
            files.set_aside(path)
    ranks.wait_for_all()
    return wanted


def save_whole(trainer: Any, trial: Any, save: Callable[[], None]) -> None:
    """Trainer pushes and rotates while other ranks still write, so both are put off."""
    directory = Path(trainer._get_output_dir(trial=trial))
    stage, name = directory / files.STAGE, f"{PREFIX}-{trainer.state.global_step}"
    siblings.claim(directory)
    if trainer.is_local_process_zero():
        files.clear_stage(directory)
    ranks.wait_for_all()
    with replaced(
        trainer, _get_output_dir=lambda trial: str(stage), _push_from_checkpoint=lambda _: None
    ):
        save()
    if trainer.state.best_model_checkpoint == str(stage / name):
        trainer.state.best_model_checkpoint = str(directory / name)
        if trainer.args.should_save:
            trainer.state.save_to_json(str(stage / name / STATE))
    _publish(trainer, stage / name, directory / name)
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(directory / name))
    if trainer.args.should_save:
        _rotate(trainer, str(directory))


def _publish(trainer: Any, staged: Path, target: Path) -> None:
    """Other nodes find something left to move only if the directory is on a disk of their own."""
    ranks.wait_for_all()
    if ranks.is_first():
        files.publish(staged, target)
    ranks.wait_for_all()
    if trainer.is_local_process_zero() and not ranks.is_first():
        with suppress(FileNotFoundError):
            files.publish(staged, target)
    ranks.wait_for_all()


def _rotate(trainer: Any, directory: str) -> None:
    if hasattr(trainer, "_rotate_checkpoints"):  # transformers 4
        trainer._rotate_checkpoints(use_mtime=False, output_dir=directory)
    else:
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        trainer_utils.rotate_checkpoints(directory, limit, best, use_mtime=True)


def _is_whole(path: Path) -> bool:
    try:
        json.loads((path / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    kinds = (".bin", ".pt", ".pth", ".safetensors")
    torn = any(files.is_torn(each) for each in path.iterdir() if each.suffix in kinds)
    return not torn and not (path / "checkpoint-is-incomplete.txt").exists()
