"""Makes a Trainer's saves by the clock, which must never be what makes its training fail."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dunscaith.hooks import clock, files, ranks, trainer_saves, whole
from dunscaith.hooks.trainer_additions import Additions
from dunscaith.hooks.trainer_saves import PREFIX, Note
from dunscaith.hooks.wrapping import replaced, wrapped

# The parts of a save that write. Unless the state is sharded, none of them has a collective.
WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


class NotWrittenError(Exception):
    """Every rank raises this when one could not write its part of a save by the clock."""


class Spares:
    def __init__(self, trainer: Any, note: Note) -> None:
        self._trainer, self._note, self._directory = trainer, note, Path(trainer.args.output_dir)
        self._is_sharded = whole.is_sharded(trainer.model_wrapped)
        self._clock = clock.Clock(clock.checkpoint_size(trainer.model), self._directory)
        self.additions = Additions(trainer)

    def save_if_due(self, step: int, save: Callable[[], None]) -> None:
        """Every rank must call this."""
        if not self._clock.is_due():
            return
        is_taken = ranks.is_first() and (self._directory / f"{PREFIX}-{step}").exists()
        is_diverged = whole.is_diverged(self._trainer.model, [self._trainer.optimizer])
        if is_diverged or ranks.largest(int(is_taken)):
            return
        try:
            save()
        except NotWrittenError as error:
            self._clock.turn_off(error)
            if ranks.is_first():
                files.clear_stage(self._directory)

    def write_own(self, save: Callable[[], None]) -> None:
        """Write one of the script's checkpoints, in the spare's room if it needs that."""

        def make_room(write: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return write(*args, **kwargs)
            except Exception as error:
                if not files.is_out_of_space(error):
                    raise
                self.drop()
                self._clock.turn_off(error)
                return write(*args, **kwargs)

        with self._around_writers(make_room):
            save()

    def write_spare(self, save: Callable[[], None]) -> None:
        """Write a spare. A rank that fails goes on to the next collective, so that none waits."""
        trainer, failures = self._trainer, list[str]()

        def tolerate(write: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return write(*args, **kwargs)
            except Exception as error:
                return failures.append(repr(error))

        def agree() -> None:
            if reasons := [each[0] for each in ranks.gather(failures) if each]:
                raise NotWrittenError(reasons[0])

        with self._around_writers(tolerate):
            save() if self._is_sharded else tolerate(save)
        agree()
        staged = Path(trainer._get_output_dir(trial=None), f"{PREFIX}-{trainer.state.global_step}")
        with replaced(trainer.args, output_dir=str(staged.parent)):
            tolerate(self.additions.add, staged, trainer.args, trainer.state, trainer.control)
        agree()
        lacking = self.additions.lacking(staged) if ranks.is_first() else []
        failures += (f"a callback has not written {name}" for name in lacking)
        agree()

    def drop(self) -> None:
        trainer_saves.drop_spares(self._directory, self._note)

    def _around_writers(self, wrapper: Callable[..., Any]) -> ExitStack:
        stack = ExitStack()
        for name in () if self._is_sharded else WRITERS:
            if hasattr(self._trainer, name):
                stack.enter_context(wrapped(self._trainer, name, wrapper))
        return stack
