"""Writes a Lightning checkpoint from one rank, with no collective."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dunscaith.hooks import (
    attempt,
    files,
    fit_data,
    fit_saves,
    ranks,
    rescue,
    settings,
    tally,
    whole,
)
from dunscaith.hooks.rescue import Mark


class Details(NamedTuple):
    # The checkpoint's keys that the next batch, a validation or the epoch's end may change.
    keys: dict[str, Any]
    # Where each rank's epoch began.
    epochs: list[dict[str, Any]]
    validates: bool


class FitRescuer(rescue.Rescuer):
    """`note` returns what the hooks keep in a checkpoint, given the ranks' positions."""

    def __init__(
        self,
        found: settings.Settings,
        trainer: Any,
        model: whole.Model,
        stops: attempt.Stops,
        path: Path,
        note: Callable[[list[str]], dict[str, Any]],
    ) -> None:
        self._trainer, self._path, self._note = trainer, path, note
        self._epochs: list[dict[str, Any]] = []
        self._own_epoch: object = None
        self._hooks_update = _may_update_after_batch(trainer)
        super().__init__(found, stops, model, path.parent, self.step())

    def share_epoch(self, epoch: dict[str, Any]) -> None:
        """Tell the other ranks where this one's epoch began. Every rank must call this."""
        if epoch is not self._own_epoch:
            self._epochs, self._own_epoch = ranks.gather(epoch), epoch

    def generators(self) -> Sequence[Any]:
        return fit_data.generators(self._trainer.fit_loop._data_fetcher)

    def step(self) -> int:
        return int(self._trainer.global_step)

    def is_updated(self) -> bool:
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        is_saving = self._tally and self._tally.is_in(tally.SAVE)
        has_run_hooks = batches.completed == batches.ready or is_saving or not self._hooks_update
        return bool(batches.processed == batches.ready and has_run_hooks)

    def details(self) -> Details:
        trainer, loop = self._trainer, self._trainer.fit_loop
        callbacks = ((each.state_key, each.state_dict()) for each in trainer.callbacks)
        keys = {
            "epoch": trainer.current_epoch,
            "callbacks": {key: state for key, state in callbacks if state},
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        }
        if trainer.datamodule and (state := trainer.datamodule.state_dict()):
            keys[type(trainer.datamodule).__qualname__] = state
        keys = whole.copied(keys) | {"loops": loop.state_dict()}
        validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
        return Details(keys, self._epochs, validates)

    def write(self, mark: Mark, stage: Path) -> Path:
        trainer, details = self._trainer, mark.details
        keys, connector = whole.copied(details.keys), copy.copy(trainer._checkpoint_connector)
        others = ("validate_loop", "test_loop", "predict_loop")
        loops = {name: getattr(trainer, name).state_dict() for name in others}
        loops["fit_loop"] = keys.pop("loops")
        connector._get_loops_state_dict = lambda: loops
        checkpoint = connector.dump_checkpoint(False) | keys
        fit_data.as_after_the_batch(checkpoint, details.validates)
        states = enumerate(checkpoint["optimizer_states"])
        checkpoint["optimizer_states"] = [mark.snapshot.optimizer_state(*each) for each in states]
        places = zip(details.epochs, mark.random_states())
        checkpoint |= self._note([json.dumps({**epoch, "now": now}) for epoch, now in places])
        staged = stage / self._path.name
        fit_saves.writer_of(trainer).save_checkpoint(checkpoint, str(staged))
        return staged

    def publish(self, mark: Mark, staged: Path) -> Path:
        files.publish(staged, self._path)
        return self._path


def _may_update_after_batch(trainer: Any) -> bool:
    """Tell whether an `on_train_batch_end` may change what a checkpoint holds, as an EMA's does."""

    def has_own(owner: Any, name: str) -> bool:
        stock = ("Callback.", "ModelHooks.", "CheckpointHooks.")
        return not getattr(getattr(owner, name), "__qualname__", "").startswith(stock)

    for each in trainer.callbacks:
        is_known = any(
            kind.__name__ in ("Hooks", "Timer", "Checkpoint") for kind in type(each).__mro__
        )
        has_state = has_own(each, "state_dict") or has_own(each, "on_save_checkpoint")
        if has_state and has_own(each, "on_train_batch_end") and not is_known:
            return True
    module = trainer.lightning_module
    untrained = (
        each for each in (*module.parameters(), *module.buffers()) if not each.requires_grad
    )
    has_more = has_own(module, "on_save_checkpoint") or any(True for _ in untrained)
    return has_own(module, "on_train_batch_end") and has_more
