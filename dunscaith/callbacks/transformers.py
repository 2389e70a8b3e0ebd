"""For Hugging Face's Trainer: `callbacks=[SaveOnStop()]`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback

from dunscaith.callbacks import asking, attempt
from dunscaith.callbacks.trainer_saves import last_checkpoint, resume_point, save_whole
from dunscaith.callbacks.wrapping import replaced, wrap

__all__ = ["SaveOnStop", "last_checkpoint"]


class SaveOnStop(TrainerCallback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    def __init__(self) -> None:
        # Set only within `train`, and only under dunscaith.
        self._trainer: Any = None
        self._until_the_end = ExitStack()
        self._stopping = False
        self._saved_step = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._trainer:
            return
        self._saved_step = state.global_step
        if state.global_step >= state.max_steps > 0:
            # Resumed from its very last step, Trainer would take one more.
            control.should_training_stop = True
            self._until_the_end.enter_context(replaced(self._trainer, _run_epoch=lambda **_: None))
        elif self._agree():
            self._leave()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._agree():
            control.should_save = True

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._agree():
            self._save()
            if not control.should_training_stop:
                self._leave()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Only now is it sure that the saved step was not the last."""
        if self._stopping and not control.should_training_stop:
            self._leave()

    on_epoch_begin = on_step_begin

    def _train(self, trainer: Any, train: Callable[[], Any]) -> Any:
        self._trainer, self._stopping = trainer, False
        attempt.doubt_done()
        try:
            with self._until_the_end:
                result = train()
        finally:
            self._trainer = None
        attempt.presume_done()
        return result

    def _agree(self) -> bool:
        if not self._trainer:
            return False
        self._stopping = self._stopping or attempt.agree_to_stop()
        return self._stopping

    def _save(self) -> None:
        trainer = self._trainer
        if self._saved_step != trainer.state.global_step:
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _leave(self) -> None:
        self._save()
        attempt.leave(self._saved_step)


def _callback(trainer: Any) -> SaveOnStop | None:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, SaveOnStop)), None)


def _train(
    train: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not (callback := _callback(trainer)):
        return train(trainer, resume_from_checkpoint, *args, **kwargs)
    asking.listen()
    resume = resume_point(trainer.args, resume_from_checkpoint)
    return callback._train(trainer, lambda: train(trainer, resume, *args, **kwargs))


def _save_checkpoint(save: Any, trainer: Any, model: Any, trial: Any, **kwargs: Any) -> None:
    if _callback(trainer):
        save_whole(trainer, trial, lambda: save(trainer, model, trial, **kwargs))
    else:
        save(trainer, model, trial, **kwargs)


# A callback is not told its trainer, and has no hook before a resume or around a save.
if asking.under_dunscaith():
    wrap(Trainer, "train", _train)
    wrap(Trainer, "_save_checkpoint", _save_checkpoint)
