"""For Hugging Face's Trainer: `callbacks=[SaveOnStop()]`."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback, __version__

from dunscaith.callbacks import asking, attempt, randomness, ranks, trainer_resume, trainer_saves
from dunscaith.callbacks.trainer_saves import Note, last_checkpoint
from dunscaith.callbacks.wrapping import replaced, require_version, wrap, wrapped

__all__ = ["SaveOnStop", "last_checkpoint"]

OLDEST = "4.46"
RESUME = "resume_from_checkpoint"

# How often this process has called `train` for each output directory.
_calls: Counter[str] = Counter()


class SaveOnStop(TrainerCallback):
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    # Set only within `train`, and only under dunscaith.
    _training: _Training | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training:
            self._training.end_step()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training:
            self._training.stop_if_asked()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Exit after a stop, since only now is it sure that the saved step was not the last."""
        if self._training and self._training.stopping:
            self._training.stop_if_asked()

    on_epoch_begin = on_step_begin


class _Training:
    """The state of one call of `train`.

    It wraps the trainer's methods, since a callback has no hook around an evaluation or a save.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._wrappers = trainer, ExitStack()
        # What a resume has changed in the trainer, until the end of that `train`.
        self.changes = ExitStack()
        self.stopping = self.is_stock = self._continues = self._saving_extra = False
        self._note, self._resumed, self._ignored_keys = Note(), None, None
        # The last step that was saved in full, that Trainer saved on schedule, and that ended an
        # epoch.
        self._saved_step = self._regular_step = self._epoch_step = 0
        # The random numbers and the callbacks' states from before a running evaluation.
        self._before: tuple[randomness.State, dict[str, Any]] | None = None

    def __enter__(self) -> _Training:
        for owner, name, wrapper in (
            (self.trainer.callback_handler, "on_train_begin", self._begin),
            (self.trainer.callback_handler, "on_epoch_end", self._end_epoch),
            (self.trainer, "_evaluate", self._evaluate),
            (self.trainer, "_maybe_log_save_evaluate", self._after_step),
            (self.trainer, "_load_rng_state", trainer_resume.load_random_numbers),
        ):
            self._wrappers.enter_context(wrapped(owner, name, wrapper))
        return self

    def __exit__(self, *_: object) -> None:
        self._wrappers.close()

    def resume_from(self, options: dict[str, Any]) -> None:
        """Change `resume_from_checkpoint` among the arguments of `train`."""
        wanted, args = options.get(RESUME), self.trainer.args
        directory = os.path.abspath(args.output_dir)
        _calls[directory] += 1
        self._note = ranks.gather(Note(attempt.job_id(), _calls[directory], str(wanted)))[0]
        self._resumed, self._continues = None, False
        if options.get("trial") is None and (RESUME in options or self.is_stock):
            self._resumed = options[RESUME] = trainer_saves.resume_point(args, wanted, self._note)
        self._ignored_keys = options.get("ignore_keys_for_eval")

    def end_step(self) -> None:
        if self.stopping:  # a loop that has no other hook
            self.stop_if_asked()
        self._agree()

    def stop_if_asked(self) -> None:
        if self._agree():
            self._save()
            if not self.trainer.control.should_training_stop:
                attempt.leave(self._saved_step)

    def save(self, trial: Any, save: Callable[[], None]) -> None:
        args, control, step = self.trainer.args, self.trainer.control, self._step
        full = self.stopping or not args.save_only_model

        def write() -> None:
            with replaced(args, save_only_model=not full):
                save()

        if not self._saving_extra:
            self._regular_step = step
        note = self._note._replace(
            extra=self._regular_step != step,
            evaluate=self._saving_extra and bool(self._before or control.should_evaluate),
            save=self._saving_extra and control.should_save,
            end_epoch=self._epoch_step != step,
        )
        trainer_saves.save_whole(self.trainer, trial, write, note)
        if full:
            self._saved_step = step

    @property
    def _step(self) -> int:
        return int(self.trainer.state.global_step)

    def _agree(self) -> bool:
        self.stopping = self.stopping or attempt.agree_to_stop()
        return self.stopping

    def _save(self) -> None:
        """Save the step for a stop, as it was before any evaluation that is cut short."""
        trainer, control = self.trainer, self.trainer.control
        if self._saved_step == self._step:
            return
        now = randomness.capture(), trainer_resume.callback_states(trainer)
        self._go_back_to(*self._before or now)
        with replaced(self, _saving_extra=True):
            trainer._save_checkpoint(trainer.model_wrapped, getattr(trainer, "_trial", None))
        self._go_back_to(*now)
        with replaced(control, should_save=False):
            trainer.callback_handler.on_save(trainer.args, trainer.state, control)

    def _go_back_to(self, numbers: randomness.State, callbacks: dict[str, Any]) -> None:
        randomness.restore(numbers)
        trainer_resume.restore_callbacks(self.trainer, callbacks)

    def _begin(self, begin: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        trainer_resume.refuse_uneven_epochs(trainer)
        trainer.control = control = begin(*args, **kwargs)
        self._saved_step = self._regular_step = self._epoch_step = self._step
        control.should_training_stop |= self._step >= trainer.state.max_steps > 0
        if self._resumed:
            self._continue(self._resumed)
        if trainer.control.should_training_stop:
            trainer_resume.take_no_step(trainer, self.changes)
        elif self.is_stock:
            self.stop_if_asked()
        return trainer.control

    def _continue(self, checkpoint: str) -> None:
        """Go on as if there had been no break, from a save of an earlier attempt or of a stop."""
        trainer = self.trainer
        note = ranks.gather(trainer_saves.read_note(checkpoint) if ranks.is_first() else Note())[0]
        self._continues = note.extra or (note.job, note.call) == (self._note.job, self._note.call)
        if not self._continues:
            return
        self._regular_step = -1 if note.extra else self._step
        self._epoch_step = -1 if note.end_epoch else self._step
        trainer_resume.keep_the_epochs_order(self.changes)
        trainer_resume.restore_callbacks(trainer, trainer.state.stateful_callbacks)
        trainer.control.should_training_stop |= trainer_resume.has_stopped_early(trainer)
        trainer_resume.finish_step(trainer, checkpoint, note, self._ignored_keys, self.changes)

    def _end_epoch(self, end: Any, *args: Any, **kwargs: Any) -> Any:
        control = end(*args, **kwargs)
        self._epoch_step = self._step
        return control

    def _evaluate(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        if self._continues and kwargs.get("skip_scheduler"):  # `eval_on_start`, which was done
            return None
        before = randomness.capture(), trainer_resume.callback_states(self.trainer)
        with replaced(self, _before=before):
            self.stop_if_asked()
            return evaluate(*args, **kwargs)

    def _after_step(self, log_evaluate_and_save: Any, *args: Any, **kwargs: Any) -> None:
        """Save for a stop, unless the epoch's end is next, which may save the step anyway."""
        log_evaluate_and_save(*args, **kwargs)
        ends_epoch = trainer_resume.is_at_epoch_end(self.trainer.state)
        if self.stopping and (self._epoch_step == self._step or not ends_epoch):
            self._save()


def _callback(trainer: Any) -> SaveOnStop | None:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, SaveOnStop)), None)


def _train(train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for Trainer's `train` and for a subclass's, which may or may not call it."""
    if not (callback := _callback(trainer)):
        with attempt.training_without_callback():
            return train(trainer, *args, **kwargs)
    if callback._training:
        return _run(callback._training, train, args, kwargs)
    attempt.doubt_done()
    with _Training(trainer) as training, replaced(callback, _training=training):
        result = _run(training, train, args, kwargs)
    attempt.presume_done()
    return result


def _run(training: _Training, train: Any, args: Any, kwargs: Any) -> Any:
    training.is_stock = inspect.unwrap(train) is inspect.unwrap(Trainer.train)
    if training.is_stock:
        asking.listen()
    else:  # until its first step has shown that it calls the callbacks
        asking.stop_listening()
    bound = inspect.signature(train).bind(training.trainer, *args, **kwargs)
    options = bound.arguments
    training.resume_from(options["kwargs"] if RESUME in options.get("kwargs", ()) else options)
    try:
        with training.changes:
            return train(*bound.args, **bound.kwargs)
    finally:
        asking.listen()


def _init(init: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    wrap(type(trainer), "train", _train)
    init(trainer, *args, **kwargs)


def _save_checkpoint(save: Any, trainer: Any, model: Any, trial: Any, **kwargs: Any) -> None:
    def write() -> None:
        save(trainer, model, trial, **kwargs)

    if not (callback := _callback(trainer)):
        write()
    elif callback._training:
        callback._training.save(trial, write)
    else:
        trainer_saves.save_whole(trainer, trial, write, Note())


def _push_to_hub(push: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer_saves.hide_from_hub(trainer.args)
    return push(trainer, *args, **kwargs)


# A callback is not told its trainer, and has no hook before a resume or around a save.
if asking.under_dunscaith():
    require_version("transformers", __version__, OLDEST)
    wrap(Trainer, "__init__", _init)
    wrap(Trainer, "train", _train)
    wrap(Trainer, "_save_checkpoint", _save_checkpoint)
    wrap(Trainer, "push_to_hub", _push_to_hub)
