"""Makes a Trainer's saves by the clock, which must never be what makes its training fail."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dunscaith.hooks import attempt, clock, files, ranks, trainer_saves, whole
from dunscaith.hooks.trainer_saves import Note
from dunscaith.hooks.wrapping import wrapped

# The parts of a save that write. Unless the state is sharded, none of them has a collective.
WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


class NotWrittenError(Exception):
    """Every rank raises this when one could not write its part of a save by the clock."""


class Spares:
    def __init__(self, trainer: Any, note: Note) -> None:
        self._trainer, self._note, self._directory = trainer, note, Path(trainer.args.output_dir)
        self._is_sharded = whole.is_sharded(trainer.model_wrapped)
        self._clock = clock.Clock(clock.checkpoint_size(trainer.model), self._directory)

    def save_if_due(self, step: int, save: Callable[[], None]) -> None:
        """Every rank must call this."""
        if not self._clock.is_due():
            return
        target = Path(trainer_saves.path_of(str(self._directory), step))
        if ranks.largest(int(ranks.is_first() and target.exists())):
            return
        try:
            save()
        except NotWrittenError as error:
            self._clock.turn_off(error)
            if ranks.is_first():
                files.clear_stage(self._directory)

    def write(self, save: Callable[[], None], is_spare: bool) -> None:
        """Write a checkpoint. One of the script's own takes the spare's room if it needs that."""
        failures: list[str] = []

        def tolerate(write: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return write(*args, **kwargs)
            except Exception as error:
                if is_spare:
                    return failures.append(str(error))
                if not files.is_out_of_space(error):
                    raise
                trainer_saves.drop_spares(self._directory, self._note)
                self._clock.turn_off(error)
                return write(*args, **kwargs)

        with ExitStack() as stack:
            for name in () if self._is_sharded else WRITERS:
                if hasattr(self._trainer, name):
                    stack.enter_context(wrapped(self._trainer, name, tolerate))
            try:
                save()
            except OSError as error:  # in trainer_state.json, which comes last
                if self._is_sharded or not is_spare:
                    raise
                failures.append(str(error))
        if is_spare and (reasons := [each[0] for each in ranks.gather(failures) if each]):
            raise NotWrittenError(reasons[0])

    def finish(self) -> None:
        directory = self._directory.absolute()
        attempt.at_clean_exit(lambda: trainer_saves.drop_spares(directory, self._note))
