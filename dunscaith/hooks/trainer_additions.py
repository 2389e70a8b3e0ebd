"""Gives a spare checkpoint the files that the script's `on_save` callbacks add to each of its own.

The script may need them to resume. A callback that has been seen to add none is not called, since
it is there to upload or to evaluate.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from dunscaith.hooks import files, ranks


def own_callbacks(trainer: Any, event: str) -> list[Any]:
    """List the callbacks whose method for an event is neither transformers' nor ours."""
    methods = (getattr(each, event) for each in trainer.callback_handler.callbacks)
    stock = ("transformers.", "dunscaith.")
    return [each for each in methods if not getattr(each, "__module__", "").startswith(stock)]


class Additions:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._callbacks = trainer, own_callbacks(trainer, "on_save")
        # What they added to the last checkpoint, or None until they have been seen.
        self._names: set[str] | None = None if self._callbacks else set()

    def watch(self, on_save: Any, checkpoint: Path) -> Any:
        """Run the callbacks after one of the script's saves. Every rank must call this."""
        if not self._callbacks:
            return on_save()
        before = _names_in(checkpoint)
        ranks.wait_for_all()
        control = on_save()
        ranks.wait_for_all()
        self._names = ranks.gather(_names_in(checkpoint) - before)[0]
        return control

    def add(self, staged: Path, args: Any, state: Any, control: Any) -> None:
        """Run the callbacks, if they may add anything. `args` has the stage as `output_dir`."""
        if self._names == set():
            return
        handler = self._trainer.callback_handler
        names = ("model", "processing_class", "optimizer", "lr_scheduler")
        given = {name: getattr(handler, name) for name in (*names, "train_dataloader")}
        for on_save in self._callbacks:
            on_save(args, state, control, eval_dataloader=handler.eval_dataloader, **given)

    def lacking(self, staged: Path) -> list[str]:
        return sorted((self._names or set()) - _names_in(staged))

    def add_alone(self, staged: Path, args: Any, state: Any, control: Any) -> list[str]:
        """Do as `add` does, on one rank. Return what is lacking, or may be each rank's own."""
        before = _names_in(staged)
        self.add(staged, args, state, control)
        added = _names_in(staged) - before if self._trainer.args.world_size > 1 else set()
        return self.lacking(staged) or [name for name in added if re.search(r"\D0+\b", name)]


def _names_in(directory: Path) -> set[str]:
    files.refresh(directory)
    return set(os.listdir(directory)) if directory.is_dir() else set()
