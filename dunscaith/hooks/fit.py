"""The callback that saves a Lightning fit at a stop, which is SaveOnStop or one that is added.

Lightning has two package names, so this file imports neither.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from dunscaith.hooks import (
    asking,
    attempt,
    fit_adoption,
    fit_data,
    fit_saves,
    fit_steps,
    ranks,
)
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.fit_spare import Spare

# The key under which a checkpoint holds each rank's place in the data.
KEY = "dunscaith"


class Hooks:
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    def __init__(self) -> None:
        self.stops = attempt.Stops()
        self.fitting = self.resuming = self._stopping = self._saving = False
        self._saved_step = 0
        self._directory_lasts: bool | None = None
        # How many more batches of this validation every rank is sure to have.
        self._common_batches = 0
        # Which call of `fit` this is, and what it was told to resume from.
        self.call = ""
        # This `fit` has resumed from a save of this job or of a stop, and goes on as if with no
        # break.
        self.continues = False
        self.position = fit_data.Position()
        # Where rescues and saves by the clock go, and what makes them once training has started.
        self.spare_path: Path | None = None
        self.spare: Spare | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"spare": None}

    @property
    def adoption(self) -> Adoption | None:
        return self.stops if isinstance(self.stops, Adoption) else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not asking.under_dunscaith():
            return
        self.stops.listen()
        fit_saves.make_atomic(trainer)
        self.fitting = self.resuming = stage == "fit"
        self._stopping = self.continues = False
        if self._directory_lasts is None:
            named = all(each.dirpath for each in fit_saves.keepers(trainer)[:1])
            self._directory_lasts = named or not trainer.loggers or bool(self.adoption)
        if self.fitting:
            attempt.doubt_done()
            self.position = fit_data.Position()
            self._go_last(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if not self.resuming:
            return
        note = checkpoint.get(KEY, {})
        self.continues = note.get("stopped") or note.get("job") == attempt.job_id()
        if self.continues and len(note["positions"]) == ranks.count():
            self.position.load(note["positions"][ranks.rank()])
        # Each attempt has the whole of `max_time`.
        for each in trainer.callbacks if self.stops_at_max_time(trainer) else ():
            if hasattr(each, "_check_time_remaining") and each.time_remaining() is not None:
                checkpoint.get("callbacks", {}).pop(each.state_key, None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_step = trainer.global_step
        if self.fitting and ranks.is_first() and not self.adoption:
            fit_saves.set_torn_aside(trainer)
        if self._agree():
            self.stops.leave(self._saved_step)
        if self.fitting and self.spare_path and not fit_steps.is_tuning(trainer):
            self.spare = Spare(trainer, self.stops, self.spare_path, self._note)

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.spare:
            self.spare.begin_update(self.position.epoch)

    def end_batch(self, trainer: Any) -> None:
        is_saved = self.spare and self.spare.end_batch(self.position.epoch, self._stopping)
        if is_saved and self.adoption:
            self.adoption.note_save(str(self.spare_path), trainer.global_step)

    def end_run(self, error: BaseException | None) -> None:
        spare, self.spare = self.spare, None
        if spare and spare.rescuer:
            spare.rescuer.after_error(error)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Save, unless a resume would skip the validation or the epoch's end that comes next."""
        loop = trainer.fit_loop
        if not (trainer.is_last_batch or loop.epoch_loop._should_check_val_fx(loop._data_fetcher)):
            self.save_if_asked(trainer, is_step_end=True)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._common_batches = 0
        if self.fitting and not trainer.sanity_checking:
            self._stop_validation(trainer)
            self._common_batches = -ranks.largest(-_safe_batches(trainer))

    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._common_batches:
            self._common_batches -= 1
            self._stop_validation(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if not self.fitting:
            return
        if repeats := self._saving and trainer.validating:
            fit_data.repeat_validation(checkpoint)
        positions = ranks.gather(self.position.dump(trainer, before_validation=repeats))
        checkpoint |= self._note(positions, self._saving, "lr_schedulers" in checkpoint)

    def _note(self, positions: list[str], stopped: bool = True, is_full: bool = True) -> Any:
        note = {"job": attempt.job_id(), "stopped": stopped, "positions": positions}
        if self.adoption and is_full:
            note["training"] = self.adoption.entry.token
        return {KEY: note}

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Exit after a stop, since only now is it sure that the saved step was not the last."""
        if self._stopping:
            self._leave(trainer)

    on_train_epoch_start = on_train_batch_start

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.fitting and self.adoption:
            fit_adoption.forget_stop(trainer, self.adoption)
        if self.fitting:
            self.stops.finish(_is_complete(trainer))
        if self.spare and not self.adoption and _is_complete(trainer):
            self.spare.drop()  # an adopted fit's goes when the job succeeds
        self.fitting = self._stopping = False

    def _go_last(self, trainer: Any) -> None:
        """Run after the other callbacks, so that a save includes their changes for the step."""
        others = [each for each in trainer.callbacks if not isinstance(each, Hooks)]
        trainer.callbacks = [*others, self]

    def stops_at_max_time(self, trainer: Any) -> bool:
        """An unedited script's `max_time` is its end, unless it has another and a rule goes on."""
        has_end = trainer.max_steps > 0 or (trainer.max_epochs or 0) > 0
        return not self.adoption or (has_end and self.adoption.settings.outlasts_limit)

    def _agree(self, is_step_end: bool = False) -> bool:
        agree = self.stops.agree_after_step if is_step_end else self.stops.agree
        self._stopping = self.fitting and (self._stopping or agree())
        return self._stopping

    def save_if_asked(self, trainer: Any, is_step_end: bool = False) -> None:
        """Save for a stop, but not during gradient accumulation, which no checkpoint can hold."""
        if trainer.fit_loop._should_accumulate() and not trainer.is_last_batch:
            return
        if self._agree(is_step_end) and self._saved_step != trainer.global_step:
            self._saving, resumed = True, trainer.ckpt_path
            if resumed and self.adoption and not fit_adoption.is_own(resumed, self.adoption):
                resumed = None
            path = fit_saves.save_last(trainer, bool(self._directory_lasts), resumed)
            if self.adoption and not any(each.save_last for each in fit_saves.keepers(trainer)):
                fit_adoption.forget_stop(trainer, self.adoption, replaced_by=path)
            self._saving, self._saved_step = False, trainer.global_step

    def _stop_validation(self, trainer: Any) -> None:
        self.save_if_asked(trainer)
        if self._stopping and not _is_ending(trainer):
            self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        for keeper in fit_saves.keepers(trainer):
            # Otherwise `save_on_exception` would take the exit as a reason to save again.
            keeper._last_global_step_saved = trainer.global_step
        self.stops.leave(self._saved_step)


def has_stopped_early(callback: Any) -> bool:
    return bool(callback.wait_count >= max(callback.patience, 1))


def _is_complete(trainer: Any) -> bool:
    is_early = any(map(has_stopped_early, trainer.early_stopping_callbacks))
    return is_early or not trainer.should_stop


def _is_ending(trainer: Any) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    early = trainer.should_stop and trainer.fit_loop._can_stop_early
    by_steps = 0 <= trainer.max_steps <= trainer.global_step
    return bool(early or by_steps or (last_epoch and trainer.is_last_batch))


def _safe_batches(trainer: Any) -> int:
    """Return at how many validation batches this rank can stop and save.

    That is 0 if their number is unknown, or if the model validates with averaged weights swapped
    in.
    """
    swaps = any(hasattr(each, "_swap_models") for each in trainer.callbacks)
    count = sum(trainer.num_val_batches)
    return 0 if swaps or math.isinf(count) else int(count)
