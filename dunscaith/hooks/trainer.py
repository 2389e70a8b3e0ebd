"""Saves and resumes Hugging Face's Trainer, whether or not its script has added SaveOnStop."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, __version__

from dunscaith.hooks import (
    attempt,
    channel,
    randomness,
    ranks,
    rates,
    tally,
    trainer_adoption,
    trainer_keeping,
    trainer_rescue,
    trainer_resume,
    trainer_saves,
    trainer_steps,
)
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.trainer_saves import Note
from dunscaith.hooks.trainer_spare import Spares
from dunscaith.hooks.wrapping import check_known, replaced, wrap, wrap_all, wrapped

OLDEST, NEXT_MAJOR = "4.46", "6"
# The private methods that a training wraps or calls.
NEEDED = (
    *("_evaluate", "_maybe_log_save_evaluate", "_get_output_dir"),
    *("_load_rng_state", "_load_optimizer_and_scheduler"),
)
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

    def __init__(self, trainer: Any, stops: attempt.Stops) -> None:
        self.trainer, self.stops, self._wrappers = trainer, stops, ExitStack()
        # What a resume has changed in the trainer, until the end of that `train`.
        self.changes = ExitStack()
        self.stopping = self.is_stock = self._continues = self._saving_extra = False
        self._spares: Spares | None = None
        self._rescuer: trainer_rescue.TrainerRescuer | None = None
        self._saving_spare = False
        self._note, self._ignored_keys, self._has_begun = Note(), None, False
        self._resumed: str | None = None
        # The optimizer's values from before a checkpoint was loaded over them.
        self._rates: rates.Values = []
        # The last step that was saved in full, that Trainer saved on schedule, and that ended an
        # epoch.
        self._saved_step = self._regular_step = self._epoch_step = 0
        # The random numbers and the callbacks' states from before a running evaluation.
        self._before: tuple[randomness.State, dict[str, Any]] | None = None

    def __enter__(self) -> _Training:
        trainer_resume.allow_numbered_cpu()
        for owner, name, wrapper in (
            (self.trainer.callback_handler, "on_train_begin", self._begin),
            (self.trainer.callback_handler, "on_pre_optimizer_step", self._begin_update),
            (self.trainer.callback_handler, "on_step_end", self._end_update),
            (self.trainer.callback_handler, "on_save", self._after_save),
            (self.trainer.callback_handler, "on_epoch_end", self._end_epoch),
            (self.trainer, "_evaluate", self._evaluate),
            (self.trainer, "_maybe_log_save_evaluate", self._after_step),
            (self.trainer, "_load_optimizer_and_scheduler", self._load_optimizer),
            (self.trainer, "_load_rng_state", trainer_resume.load_random_numbers),
        ):
            self._wrappers.enter_context(wrapped(owner, name, wrapper))
        if self.trainer.is_deepspeed_enabled:  # which loads the optimizer with the model
            loader = inspect.getmodule(Trainer), "deepspeed_load_checkpoint"
            self._wrappers.enter_context(wrapped(*loader, self._load_optimizer))
        return self

    def __exit__(self, *_: object) -> None:
        self._wrappers.close()

    def end(self, error: BaseException | None) -> None:
        if self._rescuer:
            self._rescuer.after_error(error)
        if not (self._spares and ranks.is_first()) or error:
            return
        if isinstance(self.stops, Adoption):
            trainer_keeping.hide_spare(Path(self.trainer.args.output_dir), self.stops.entry)
        elif trainer_resume.is_complete(self.trainer):
            self._spares.drop()

    def resume_from(self, options: dict[str, Any], can_be_told: bool) -> None:
        """Change `resume_from_checkpoint` among the arguments of `train`."""
        wanted, args = options.get(RESUME), self.trainer.args
        self._ignored_keys = options.get("ignore_keys_for_eval")
        if isinstance(self.stops, Adoption):
            if can_be_told:
                options[RESUME] = self._resume_adopted(self.stops, wanted)
            return
        directory = os.path.abspath(args.output_dir)
        _calls[directory] += 1
        self._note = ranks.gather(Note(attempt.job_id(), _calls[directory], str(wanted)))[0]
        self._resumed, self._continues = None, False
        if options.get("trial") is None and (RESUME in options or self.is_stock):
            self._resumed = options[RESUME] = trainer_saves.resume_point(args, wanted, self._note)

    def _resume_adopted(self, adoption: Adoption, wanted: Any) -> Any:
        """A subclass's `train` may pass our answer on to Trainer's, or call that several times."""
        if self._has_begun and (another := trainer_adoption.adopt(self.trainer, wanted)):
            adoption.finish(is_complete=False)
            self.stops = adoption = another
        elif wanted and wanted == self._resumed:
            return wanted
        self._has_begun = self._continues = False
        self._note, self._resumed = trainer_adoption.resume_point(self.trainer, adoption, wanted)
        return self._resumed

    def end_step(self) -> None:
        if self.stopping:  # a loop that has no other hook
            self.stop_if_asked()
        self.stopping = self.stopping or self.stops.agree_after_step()

    def stop_if_asked(self) -> None:
        if self._agree():
            self._save()
            if not self.trainer.control.should_training_stop:
                self.stops.leave(self._saved_step)

    def save(self, trial: Any, save: Callable[[], None]) -> None:
        args, control, step = self.trainer.args, self.trainer.control, self._step
        full = self.stopping or self._saving_spare or not args.save_only_model

        def write() -> None:
            with replaced(args, save_only_model=not full):
                if self._spares and self._saving_spare:
                    self._spares.write_spare(save)
                else:
                    self._spares.write_own(save) if self._spares else save()

        if not self._saving_extra:
            self._regular_step = step
        note = self._note._replace(
            extra=self._regular_step != step,
            spare=self._saving_spare,
            evaluate=self._saving_extra and bool(self._before or control.should_evaluate),
            save=self._saving_extra and control.should_save,
            end_epoch=self._epoch_step != step,
        )
        trainer_saves.save_whole(self.trainer, trial, write, note)
        if full:
            self._saved_step = step
        if full and self._rescuer:
            self._rescuer.saved = step
        if full and tally.current:
            tally.current.saved()
        if isinstance(self.stops, Adoption):
            self.stops.note_save(trainer_saves.path_of(args.output_dir, step), step)

    @property
    def _step(self) -> int:
        return int(self.trainer.state.global_step)

    def _agree(self) -> bool:
        self.stopping = self.stopping or self.stops.agree()
        return self.stopping

    def _save(self) -> None:
        """Save the step for a stop, as it was before any evaluation that is cut short."""
        trainer, control = self.trainer, self.trainer.control
        if self._saved_step == self._step:
            return
        now = randomness.capture(), trainer_resume.callback_states(trainer)
        self._go_back_to(*self._before or now)
        self._save_extra()
        self._go_back_to(*now)
        with replaced(control, should_save=False):
            trainer.callback_handler.on_save(trainer.args, trainer.state, control)

    def _save_extra(self, is_spare: bool = False) -> None:
        trainer = self.trainer
        with replaced(self, _saving_extra=True, _saving_spare=is_spare):
            trainer._save_checkpoint(trainer.model_wrapped, getattr(trainer, "_trial", None))

    def _go_back_to(self, numbers: randomness.State, callbacks: dict[str, Any]) -> None:
        randomness.restore(numbers)
        trainer_resume.restore_callbacks(self.trainer, callbacks)

    def _load_optimizer(self, load: Any, *args: Any, **kwargs: Any) -> Any:
        self._rates = self._rates or rates.configured([self.trainer.optimizer])
        return load(*args, **kwargs)

    def _begin(self, begin: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        self._has_begun = True
        if problem := trainer_resume.uneven_epochs(trainer):
            if not isinstance(self.stops, Adoption):
                raise RuntimeError(problem)
            trainer_adoption.refuse_after_first_epoch(trainer, problem)
        if isinstance(self.stops, Adoption):
            optimizers, schedulers = [trainer.optimizer], [trainer.lr_scheduler]
            wanted, self._rates = self._rates or rates.configured(optimizers), []
            rates.carry_over(self.stops, wanted, self._step, optimizers, schedulers)
        trainer.control = control = begin(*args, **kwargs)
        self._saved_step = self._regular_step = self._epoch_step = self._step
        control.should_training_stop |= self._step >= trainer.state.max_steps > 0
        if self._spares and ranks.is_first() and not self._resumed:
            self._spares.drop()  # `auto_find_batch_size` has begun again
        self._spares = self._rescuer = None
        if self._resumed:
            self._continue(self._resumed)
        if getattr(trainer, "_trial", None) is None:
            self._spares = spares = Spares(trainer, self._note)
            self._rescuer = trainer_rescue.rescuer_for(
                trainer, self.stops, self._note, spares.additions
            )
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

    def _begin_update(self, begin: Any, *args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        if self._rescuer:
            self._rescuer.begin_update()
        return control

    def _end_update(self, end: Any, *args: Any, **kwargs: Any) -> Any:
        control = end(*args, **kwargs)
        if self._rescuer:
            self._rescuer.end_step()
        return control

    def _after_save(self, on_save: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._spares:
            return on_save(*args, **kwargs)
        checkpoint = Path(trainer_saves.path_of(self.trainer.args.output_dir, self._step))
        return self._spares.additions.watch(lambda: on_save(*args, **kwargs), checkpoint)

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
        """Save for a stop or by the clock, unless the epoch's end is next and may save anyway."""
        log_evaluate_and_save(*args, **kwargs)
        ends_epoch = trainer_resume.is_at_epoch_end(self.trainer.state)
        if ends_epoch and self._epoch_step != self._step:
            return
        if self.stopping:
            self._save()
        elif self._spares and not self.trainer.control.should_training_stop:
            self._spares.save_if_due(self._step, lambda: self._save_extra(is_spare=True))


def _callback(trainer: Any) -> SaveOnStop | None:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, SaveOnStop)), None)


def _train(train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for Trainer's `train` and for a subclass's, which may or may not call it."""
    call = callback = None
    with channel.standing_aside("Trainer"):
        callback, call = _callback(trainer), _Call(train, trainer, args, kwargs)
    if call is None:
        return train(trainer, *args, **kwargs)
    if callback and callback._training:
        return call.run(callback._training)
    with trainer_steps.counted(trainer, call.is_stock):
        if callback:
            attempt.doubt_done()
            return _train_with(callback, attempt.Stops(), call)
        with attempt.training_without_callback():
            is_trial = call.options.get("trial") is not None
            wanted = call.options.get(RESUME)
            if is_trial or not (adoption := trainer_adoption.adopt(trainer, wanted)):
                return train(trainer, *args, **kwargs)
            trainer.add_callback(callback := SaveOnStop())
            try:
                return _train_with(callback, adoption, call)
            finally:
                trainer.remove_callback(SaveOnStop)


def _train_with(callback: SaveOnStop, stops: attempt.Stops, call: _Call) -> Any:
    with _Training(call.trainer, stops) as training, replaced(callback, _training=training):
        try:
            result = call.run(training)
        except BaseException as error:
            training.end(error)
            raise
        else:
            training.end(None)
            training.stops.finish(trainer_resume.is_complete(call.trainer))
        finally:
            training.stops.close()
    return result


class _Call:
    """A call of `train`, whose arguments can be changed."""

    def __init__(self, train: Any, trainer: Any, args: Any, kwargs: Any) -> None:
        self.trainer, self._train = trainer, train
        self.is_stock = inspect.unwrap(train) is inspect.unwrap(Trainer.train)
        signature = inspect.signature(train)
        self._bound = signature.bind(trainer, *args, **kwargs)
        self.options = self._bound.arguments
        if RESUME in self.options.get("kwargs", ()):
            self.options = self.options["kwargs"]
        self._can_be_told = RESUME in signature.parameters or RESUME in self.options

    def run(self, training: _Training) -> Any:
        training.is_stock = self.is_stock
        # Only its first step shows that a subclass's own loop calls the callbacks.
        training.stops.listen(surely=self.is_stock)
        training.resume_from(self.options, self._can_be_told)
        try:
            with training.changes:
                return self._train(*self._bound.args, **self._bound.kwargs)
        finally:
            training.stops.listen()


def _init(init: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    wrap(type(trainer), "train", _train)
    trainer_adoption.note_seed()
    init(trainer, *args, **kwargs)


def _save_checkpoint(
    save: Any, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    def write() -> None:
        save(trainer, model, trial, *args, **kwargs)

    if not (callback := _callback(trainer)):
        write()
    elif callback._training:
        callback._training.save(trial, write)
    else:
        trainer_saves.save_whole(trainer, trial, write, Note())


def _push_to_hub(push: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer_saves.hide_from_hub(trainer.args)
    return push(trainer, *args, **kwargs)


def adapt(module: Any) -> None:
    """Wrap Trainer, if the hooks know its version."""
    check_known("transformers", __version__, OLDEST, NEXT_MAJOR)
    for name in NEEDED:
        getattr(Trainer, name)
    wrap_trainer()


def wrap_trainer() -> None:
    """A callback is not told its trainer, and has no hook before a resume or around a save."""
    wrap_all(
        (Trainer, "__init__", _init),
        (Trainer, "train", _train),
        (Trainer, "_save_checkpoint", _save_checkpoint),
        (Trainer, "push_to_hub", _push_to_hub),
    )
