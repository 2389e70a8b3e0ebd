"""SaveOnStop's hooks, for Lightning under either of its package names."""

from __future__ import annotations

import math
from typing import Any

from dunscaith.callbacks import asking, attempt, fit_saves, ranks
from dunscaith.callbacks.wrapping import wrap


class Hooks:
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    # A Checkpoint with the hooks of `EpochEnd`.
    epoch_end: type[EpochEnd]

    def __init__(self) -> None:
        self._fitting = self._stopping = self._saving = False
        self._saved_step = 0
        self._directory_lasts: bool | None = None
        # How many more of this validation's batches every rank is sure to have.
        self._common_batches = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not asking.under_dunscaith():
            return
        asking.listen()
        # Lightning's own handlers start a collective inside the signal, or requeue the job.
        trainer._signal_connector.register_signal_handlers = asking.listen
        fit_saves.make_atomic(trainer)
        self._fitting, self._stopping = stage == "fit", False
        if self._directory_lasts is None:
            named = all(each.dirpath for each in fit_saves.keepers(trainer)[:1])
            self._directory_lasts = named or not trainer.loggers
        if self._fitting:
            attempt.doubt_done()
            self._go_last(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """Each attempt has the whole of `max_time`."""
        for each in trainer.callbacks if self._fitting else ():
            if hasattr(each, "_check_time_remaining") and each.time_remaining() is not None:
                checkpoint.get("callbacks", {}).pop(each.state_key, None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_step = trainer.global_step
        if self._fitting and ranks.is_first():
            fit_saves.set_torn_aside(trainer)
        if self._agree():
            attempt.leave(self._saved_step)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Resumed from an epoch's last batch, Lightning would skip that epoch's end."""
        if not trainer.is_last_batch:
            self._save_if_asked(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._common_batches = 0
        if self._fitting and not trainer.sanity_checking:
            self._stop_validation(trainer)
            self._common_batches = -ranks.largest(-_safe_batches(trainer))

    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._common_batches:
            self._common_batches -= 1
            self._stop_validation(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._saving and trainer.validating:
            _repeat_validation(checkpoint)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Only now is it sure that the saved step was not the last."""
        if self._stopping:
            self._leave(trainer)

    on_train_epoch_start = on_train_batch_start

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fitting:
            attempt.presume_done()
        self._fitting = self._stopping = False

    def _go_last(self, trainer: Any) -> None:
        """A save must hold what the other callbacks have made of the step."""
        others = [each for each in trainer.callbacks if not isinstance(each, (Hooks, EpochEnd))]
        trainer.callbacks = [*others, self, self.epoch_end(self)]

    def _agree(self) -> bool:
        self._stopping = self._fitting and (self._stopping or attempt.agree_to_stop())
        return self._stopping

    def _save_if_asked(self, trainer: Any) -> None:
        """No checkpoint holds the gradients of half a step."""
        if trainer.fit_loop._should_accumulate() and not trainer.is_last_batch:
            return
        if self._agree() and self._saved_step != trainer.global_step:
            self._saving = True
            fit_saves.save_last(trainer, bool(self._directory_lasts))
            self._saving, self._saved_step = False, trainer.global_step

    def _stop_validation(self, trainer: Any) -> None:
        self._save_if_asked(trainer)
        if self._stopping and not _is_ending(trainer):
            self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        for keeper in fit_saves.keepers(trainer):
            # Or `save_on_exception` takes the exit for a reason to save again.
            keeper._last_global_step_saved = trainer.global_step
        attempt.leave(self._saved_step)


class EpochEnd:
    """At an epoch's end only a Checkpoint is called after early stopping and ModelCheckpoint."""

    best_model_path = ""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._hooks._save_if_asked(trainer)


def adapt(package: Any) -> None:
    """Lightning has no hook before it chooses a checkpoint, and does not say why it stops."""
    if asking.under_dunscaith():
        connector = package.trainer.connectors.checkpoint_connector._CheckpointConnector
        wrap(connector, "_parse_ckpt_path", _choose_checkpoint)
        wrap(package.callbacks.Timer, "_check_time_remaining", _check_time)


def _choose_checkpoint(choose: Any, connector: Any, fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
    chosen, trainer = choose(connector, fn, ckpt_path, **kwargs), connector.trainer
    return fit_saves.resume_point(trainer, ckpt_path, chosen) if _has_hooks(trainer) else chosen


def _check_time(check: Any, timer: Any, trainer: Any) -> None:
    if not _has_hooks(trainer):
        check(timer, trainer)
        return
    early, trainer.should_stop = trainer.should_stop, False
    check(timer, trainer)
    if trainer.should_stop and ranks.is_first():
        asking.ask()
    trainer.should_stop = early


def _has_hooks(trainer: Any) -> bool:
    return any(isinstance(each, Hooks) for each in trainer.callbacks)


def _is_ending(trainer: Any) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    early = trainer.should_stop and trainer.fit_loop._can_stop_early
    by_steps = 0 <= trainer.max_steps <= trainer.global_step
    return bool(early or by_steps or (last_epoch and trainer.is_last_batch))


def _safe_batches(trainer: Any) -> int:
    """0 if their number is unknown, or the model validates with averaged weights in it."""
    swaps = any(hasattr(each, "_swap_models") for each in trainer.callbacks)
    count = sum(trainer.num_val_batches)
    return 0 if swaps or math.isinf(count) else int(count)


def _repeat_validation(checkpoint: Any) -> None:
    """Lightning goes back to a validation only from inside a batch. Make that the first."""
    if loops := checkpoint.get("loops"):
        progress = loops["fit_loop"]["epoch_loop.val_loop.batch_progress"]
        done = progress["total"]["completed"]
        progress["total"].update(ready=done + 1, started=done + 1, processed=done)
        progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)
