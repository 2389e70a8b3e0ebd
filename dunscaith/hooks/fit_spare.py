"""Looks after a fit's *spare*: the one file that its rescues and its saves by the clock replace."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dunscaith.hooks import attempt, clock, files, fit_saves, ranks, rescue, settings, whole
from dunscaith.hooks.fit_rescue import FitRescuer
from dunscaith.hooks.wrapping import wrapped


def path_for(directory: Any, training: object) -> Path | None:
    """Name the spare of a training, and shut out any rescue that an earlier attempt has begun."""
    if not fit_saves.is_local(directory):
        return None
    if ranks.is_first():
        files.discard(files.rescue_stage(Path(directory)))
    digest = hashlib.sha256(ascii(training).encode()).hexdigest()[:8]
    return Path(os.path.abspath(directory), f"spare-{digest}.ckpt")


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
        self.clock = clock.Clock(clock.checkpoint_size(trainer.lightning_module), path.parent)
        parts = trainer.strategy.model, trainer.lightning_module, lambda: trainer.optimizers
        model = rescue.model_to_rescue(*parts)
        self.rescuer = found and model and FitRescuer(found, trainer, model, stops, path, note)

    def save(self) -> None:
        """Save by the clock. Training goes on if that cannot be written."""

        def write(save: Any, *args: Any, **kwargs: Any) -> None:
            try:
                save(*args, **kwargs)
            except Exception as error:
                if self._is_sharded:  # the other ranks wait in a collective
                    raise
                failures.append(error)
                files.clear_stage(self.path.parent)
                self.clock.turn_off(error)

        failures: list[Exception] = []
        before = self.rescuer.saved if self.rescuer else 0
        with wrapped(self._trainer.strategy, "save_checkpoint", write):
            self._trainer.save_checkpoint(str(self.path), weights_only=False)
        if ranks.largest(len(failures)) and self.rescuer:
            self.rescuer.saved = before

    def make_room(self, save: Any, *args: Any, **kwargs: Any) -> None:
        """Write one of the script's own saves, in place of the spare if the two do not fit."""
        try:
            save(*args, **kwargs)
        except Exception as error:
            if self._is_sharded or not (files.is_out_of_space(error) and self.path.exists()):
                raise
            self.clock.turn_off(error)
            files.discard(self.path)
            save(*args, **kwargs)

    def note_save(self, path: Any) -> None:
        """Note a save that the next attempt would resume, and drop the spare if it is another."""
        if hasattr(self._trainer.strategy.checkpoint_io, "checkpoint_io"):  # still being written
            return
        if self.rescuer:
            self.rescuer.saved = self._trainer.global_step
        if ranks.is_first() and Path(path) != self.path:
            files.discard(self.path)

    def finish(self) -> None:
        attempt.at_clean_exit(lambda: files.discard(self.path))
