"""Looks after a fit's *spare*: the one file that its rescues and its saves by the clock replace."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dunscaith.hooks import (
    attempt,
    clock,
    files,
    fit_data,
    fit_saves,
    ranks,
    rescue,
    settings,
    whole,
)
from dunscaith.hooks.fit_rescue import FitRescuer


def path_for(directory: Any, training: object) -> Path | None:
    """Name the spare of a training, and shut out any rescue that an earlier attempt has begun.

    A script that looks for `*.ckpt` must not take it for one of its own.
    """
    if not fit_saves.is_local(directory):
        return None
    if ranks.is_first():
        files.discard(files.rescue_stage(Path(directory)))
    digest = hashlib.sha256(ascii(training).encode()).hexdigest()[:8]
    return Path(os.path.abspath(directory), f".spare-{digest}")


def is_newer(spare: Path | None, other: Any) -> bool:
    if not (spare and spare.exists()) or files.is_torn(spare):
        return False
    return not (other and os.path.exists(other)) or os.path.getmtime(spare) > os.path.getmtime(
        other
    )


class Spare:
    """Every rank must make one when training starts. `note` is as for `FitRescuer`."""

    def __init__(
        self,
        trainer: Any,
        stops: attempt.Stops,
        path: Path,
        note: Callable[[list[str]], dict[str, Any]],
    ) -> None:
        self._trainer, self.path, found = trainer, path, settings.read()
        self._is_sharded = whole.is_sharded(trainer.strategy.model)
        self._clock = clock.Clock(clock.checkpoint_size(trainer.lightning_module), path.parent)
        self._step = trainer.global_step
        parts = trainer.strategy.model, trainer.lightning_module, lambda: trainer.optimizers
        model = rescue.model_to_rescue(*parts)
        self.rescuer = found and model and FitRescuer(found, trainer, model, stops, path, note)

    def begin_update(self, epoch: dict[str, Any]) -> None:
        """A module that steps its optimizers itself need not do so on every rank, or only once."""
        if self.rescuer and self._trainer.lightning_module.automatic_optimization:
            self.rescuer.share_epoch(epoch)
            self.rescuer.begin_update()
        elif self.rescuer:
            self.rescuer.forget_mark()

    def end_batch(self, epoch: dict[str, Any], is_stopping: bool) -> bool:
        """Mark the step after all of its hooks, and return whether the clock has saved it."""
        trainer = self._trainer
        # Otherwise gradients are accumulating, which no checkpoint holds.
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if self.rescuer and not trainer.lightning_module.automatic_optimization:
            self.rescuer.share_epoch(epoch)
            self.rescuer.begin_update(is_whole=has_stepped)
        if self.rescuer:
            self.rescuer.end_update()
        return not is_stopping and self._clock.is_due(has_stepped) and self._save()

    def make_room(self, save: Any, *args: Any, **kwargs: Any) -> None:
        """Write one of the script's own saves, in place of the spare if the two do not fit."""
        try:
            save(*args, **kwargs)
        except Exception as error:
            if self._is_sharded or not (files.is_out_of_space(error) and self.path.exists()):
                raise
            self._clock.turn_off(error)
            self.drop()
            save(*args, **kwargs)

    def note_save(self) -> None:
        """Note one of the script's saves that the next attempt would resume."""
        if not hasattr(self._trainer.strategy.checkpoint_io, "checkpoint_io"):  # still writing
            self._note_saved()
            self.drop()

    def drop(self) -> None:
        if ranks.is_first():
            files.discard(self.path)

    def _save(self) -> bool:
        """Save by the clock. Training goes on if that fails."""
        trainer, loop, checkpoint = self._trainer, self._trainer.fit_loop, dict[str, Any]()

        def dump() -> None:
            checkpoint.update(trainer._checkpoint_connector.dump_checkpoint(False))
            validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
            fit_data.as_after_the_batch(checkpoint, validates)

        if whole.is_diverged(trainer.lightning_module, trainer.optimizers):
            return False
        for part in (dump, lambda: trainer.strategy.save_checkpoint(checkpoint, str(self.path))):
            if failure := next(filter(None, ranks.gather(self._failure_of(part))), ""):
                self._clock.turn_off(failure)
                if ranks.is_first():
                    files.clear_stage(self.path.parent)
                return False
        self._note_saved()
        return True

    def _failure_of(self, part: Callable[[], None]) -> str:
        try:
            part()
        except Exception as error:
            if self._is_sharded:  # the other ranks wait in a collective
                raise
            return repr(error)
        return ""

    def _note_saved(self) -> None:
        if self.rescuer:
            self.rescuer.saved = self._trainer.global_step
