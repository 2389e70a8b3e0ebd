"""Saves and resumes a Lightning fit, whether or not its script has added SaveOnStop.

Lightning has two package names, so this file imports neither.
"""

from __future__ import annotations

import functools
import math
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from typing import Any

from dunscaith.hooks import (
    adoption,
    asking,
    attempt,
    fit_adoption,
    fit_data,
    fit_saves,
    fit_steps,
    ranks,
    trackers,
)
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.wrapping import check_known, require_version, wrap_all, wrapped

OLDEST, NEXT_MAJOR = "2.5", "3"
# The key under which a checkpoint holds each rank's place in the data.
KEY = "dunscaith"

# How often this process has called `fit` for each directory.
_calls: Counter[str] = Counter()
# Whether the script has imported SaveOnStop, which replaces Lightning's handlers in every fit.
_is_imported = False


class Hooks:
    """On a stop all ranks save the same step, and exit unless training ends there anyway."""

    def __init__(self) -> None:
        self._stops = attempt.Stops()
        self._fitting = self._resuming = self._stopping = self._saving = False
        self._saved_step = 0
        self._directory_lasts: bool | None = None
        # How many more batches of this validation every rank is sure to have.
        self._common_batches = 0
        # Which call of `fit` this is, and what it was told to resume from.
        self._call = ""
        # This `fit` has resumed from a save of this job or of a stop, and goes on as if with no
        # break.
        self._continues = False
        self._position = fit_data.Position()

    @property
    def _adoption(self) -> Adoption | None:
        return self._stops if isinstance(self._stops, Adoption) else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not asking.under_dunscaith():
            return
        self._stops.listen()
        fit_saves.make_atomic(trainer)
        self._fitting = self._resuming = stage == "fit"
        self._stopping = self._continues = False
        if self._directory_lasts is None:
            named = all(each.dirpath for each in fit_saves.keepers(trainer)[:1])
            self._directory_lasts = named or not trainer.loggers or bool(self._adoption)
        if self._fitting:
            attempt.doubt_done()
            self._position = fit_data.Position()
            self._go_last(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if not self._resuming:
            return
        note = checkpoint.get(KEY, {})
        self._continues = note.get("stopped") or note.get("job") == attempt.job_id()
        if self._continues and len(note["positions"]) == ranks.count():
            self._position.load(note["positions"][ranks.rank()])
        # Each attempt has the whole of `max_time`.
        for each in trainer.callbacks if self._stops_at_max_time(trainer) else ():
            if hasattr(each, "_check_time_remaining") and each.time_remaining() is not None:
                checkpoint.get("callbacks", {}).pop(each.state_key, None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_step = trainer.global_step
        if self._fitting and ranks.is_first() and not self._adoption:
            fit_saves.set_torn_aside(trainer)
        if self._agree():
            self._stops.leave(self._saved_step)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Save, unless a resume would skip the validation or the epoch's end that comes next."""
        loop = trainer.fit_loop
        if not (trainer.is_last_batch or loop.epoch_loop._should_check_val_fx(loop._data_fetcher)):
            self._save_if_asked(trainer, is_step_end=True)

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
        if not self._fitting:
            return
        if repeats := self._saving and trainer.validating:
            _repeat_validation(checkpoint)
        positions = ranks.gather(self._position.dump(trainer, before_validation=repeats))
        checkpoint[KEY] = {"job": attempt.job_id(), "stopped": self._saving, "positions": positions}
        if self._adoption and "lr_schedulers" in checkpoint:
            checkpoint[KEY]["training"] = self._adoption.entry.token

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Exit after a stop, since only now is it sure that the saved step was not the last."""
        if self._stopping:
            self._leave(trainer)

    on_train_epoch_start = on_train_batch_start

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fitting and self._adoption:
            fit_adoption.forget_stop(trainer, self._adoption)
        if self._fitting:
            self._stops.finish(_is_complete(trainer))
        self._fitting = self._stopping = False

    def _go_last(self, trainer: Any) -> None:
        """Run after the other callbacks, so that a save includes their changes for the step."""
        others = [each for each in trainer.callbacks if not isinstance(each, Hooks)]
        trainer.callbacks = [*others, self]

    def _stops_at_max_time(self, trainer: Any) -> bool:
        """An unedited script's `max_time` is its end, unless it has another and a rule goes on."""
        has_end = trainer.max_steps > 0 or (trainer.max_epochs or 0) > 0
        return not self._adoption or (has_end and self._adoption.settings.outlasts_limit)

    def _agree(self, is_step_end: bool = False) -> bool:
        agree = self._stops.agree_after_step if is_step_end else self._stops.agree
        self._stopping = self._fitting and (self._stopping or agree())
        return self._stopping

    def _save_if_asked(self, trainer: Any, is_step_end: bool = False) -> None:
        """Save for a stop, but not during gradient accumulation, which no checkpoint can hold."""
        if trainer.fit_loop._should_accumulate() and not trainer.is_last_batch:
            return
        if self._agree(is_step_end) and self._saved_step != trainer.global_step:
            self._saving, resumed = True, trainer.ckpt_path
            if resumed and self._adoption and not fit_adoption.is_own(resumed, self._adoption):
                resumed = None
            path = fit_saves.save_last(trainer, bool(self._directory_lasts), resumed)
            if self._adoption and not any(each.save_last for each in fit_saves.keepers(trainer)):
                fit_adoption.forget_stop(trainer, self._adoption, replaced_by=path)
            self._saving, self._saved_step = False, trainer.global_step

    def _stop_validation(self, trainer: Any) -> None:
        self._save_if_asked(trainer)
        if self._stopping and not _is_ending(trainer):
            self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        for keeper in fit_saves.keepers(trainer):
            # Otherwise `save_on_exception` would take the exit as a reason to save again.
            keeper._last_global_step_saved = trainer.global_step
        self._stops.leave(self._saved_step)


def adapt(package: Any) -> None:
    """Wrap Lightning, if the hooks know its version."""
    check_known("Lightning", package.__version__, OLDEST, NEXT_MAJOR)
    _wrap(package)
    trackers.adapt_lightning(package)


def adapt_for_callback(package: Any) -> None:
    global _is_imported
    if asking.under_dunscaith():
        require_version("Lightning", package.__version__, OLDEST)
        _is_imported = True
        _wrap(package)


def _wrap(package: Any) -> None:
    """Wrap the parts of Lightning for which it has no hook."""
    connectors, loops = package.trainer.connectors, package.loops
    checkpoints = connectors.checkpoint_connector._CheckpointConnector
    wrap_all(
        (package.Trainer, "_run", _run),
        (package.Trainer, "save_checkpoint", _save_checkpoint),
        (package.strategies.launchers._MultiProcessingLauncher, "launch", _launch),
        (connectors.signal_connector._SignalConnector, "register_signal_handlers", _keep_handlers),
        (checkpoints, "_parse_ckpt_path", _choose_checkpoint),
        (checkpoints, "resume_end", _end_resume),
        (package.callbacks.Timer, "_check_time_remaining", _check_time),
        (loops._FitLoop, "reset", _reset_fit),
        (loops._FitLoop, "on_run_start", _start_fit),
        (loops._FitLoop, "on_advance_end", _end_epoch),
        (loops._TrainingEpochLoop, "on_run_start", _start_epoch),
        (loops._EvaluationLoop, "reset", _start_validation),
        (loops.fetchers._DataFetcher, "__iter__", fit_data.note_start),
    )


def _run(run: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a `fit`, and adopt it if it has no callback. If nobody saves it, a stop is fatal."""
    if trainer.state.fn != "fit":
        return run(trainer, model, *args, **kwargs)
    with fit_steps.counted(trainer, model), ExitStack() as stack:
        if not _hooks(trainer):
            stack.enter_context(attempt.training_without_callback())
            adopt = functools.partial(_adopt, trainer, kwargs.get("ckpt_path"), stack)
            stack.enter_context(wrapped(trainer._data_connector, "prepare_data", adopt))
        return run(trainer, model, *args, **kwargs)


def _adopt(trainer: Any, wanted: Any, stack: ExitStack, prepare_data: Any) -> None:
    """Add the callback when the ranks have just met, unless the model has brought it."""
    prepare_data()
    if _hooks(trainer) or not (adopted := fit_adoption.adopt(trainer, wanted)):
        return
    base = next(each for each in type(trainer).__mro__ if "fit" in vars(each) and _package(each))
    hooks = _callback_class(_package(base))()
    hooks._stops = adopted
    trainer.callbacks.append(hooks)
    stack.callback(adopted.close)
    stack.callback(lambda: hooks in trainer.callbacks and trainer.callbacks.remove(hooks))

    def restore(load: Any, chosen: Any = None, *args: Any, **kwargs: Any) -> None:
        load(fit_adoption.resume_point(trainer, adopted, chosen), *args, **kwargs)

    connector = trainer._checkpoint_connector
    stack.enter_context(wrapped(connector, "_restore_modules_and_callbacks", restore))


def _package(kind: type) -> Any:
    name = kind.__module__.removesuffix(".trainer.trainer")
    return sys.modules[name] if name in ("lightning.pytorch", "pytorch_lightning") else None


@functools.cache
def _callback_class(package: Any) -> Any:
    """Return a class whose instances are pickled as a callback that does nothing."""
    methods = {"__reduce__": lambda _: (package.Callback, ())}
    return type("SaveOnStop", (Hooks, package.Callback), methods)


def _keep_handlers(register: Any, connector: Any) -> None:
    """Skip Lightning's signal handlers, which exit 0, start a collective, or requeue the job.

    An unedited script may rely on that requeue, so it loses only the handler for the stop signal.
    """
    hooks = _hooks(connector.trainer)
    if _is_imported:
        return
    numbers = {signal.SIGTERM, asking.stop_signal()} if hooks else set()
    unhandled = [each for each in numbers if not adoption.is_taken(each)]
    register(connector)
    for number in unhandled if threading.current_thread() is threading.main_thread() else ():
        signal.signal(number, signal.SIG_DFL)


def _launch(launch: Any, launcher: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Refuse a strategy whose main process would wait for ever after its ranks had saved."""
    if trainer and trainer.state.fn == "fit" and _hooks(trainer):
        raise RuntimeError(
            "SaveOnStop cannot stop the strategies ddp_spawn, ddp_fork and ddp_notebook; "
            'use strategy="ddp"'
        )
    return launch(launcher, *args, trainer=trainer, **kwargs)


def _choose_checkpoint(choose: Any, connector: Any, fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
    if not (hooks := _hooks(trainer := connector.trainer)):
        return choose(connector, fn, ckpt_path, **kwargs)
    fit_saves.refresh(trainer, ckpt_path)
    if fn == "fit":
        directory = str(fit_saves.home(trainer))
        _calls[directory] += 1
        hooks._call = f"{_calls[directory]} {ckpt_path}"
        if ckpt_path != "last" and (own := fit_saves.saved_by(trainer, hooks._call)):
            ckpt_path = own
    return fit_saves.resume_point(trainer, ckpt_path, choose(connector, fn, ckpt_path, **kwargs))


def _end_resume(end: Any, connector: Any) -> None:
    """Check that all ranks resumed the same step, since each chose before the ranks had met."""
    end(connector)
    if (hooks := _hooks(trainer := connector.trainer)) and hooks._resuming:
        hooks._resuming = False
        if not hooks._adoption:
            fit_saves.forget_at_success(trainer, hooks._call)
        steps = dict(enumerate(ranks.gather(trainer.global_step)))
        attempt.require_one_step(steps, fit_saves.home(trainer))
        if hooks._continues and any(map(_has_stopped_early, trainer.early_stopping_callbacks)):
            trainer.should_stop = True


def _has_stopped_early(callback: Any) -> bool:
    return bool(callback.wait_count >= max(callback.patience, 1))


def _save_checkpoint(save: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Save in full what the next attempt resumes, and record which call of `fit` saved it."""
    hooks = _hooks(trainer)
    is_last = hooks and hooks._fitting and fit_saves.is_resumed(trainer, filepath)
    if hooks and hooks._adoption:  # first, so that a kill cannot leave a save unknown
        is_partial = not is_last and bool(args[0] if args else kwargs.get("weights_only"))
        hooks._adoption.note_save(str(filepath), trainer.global_step, weightsOnly=is_partial)
    if not (hooks and is_last):
        save(trainer, filepath, *args, **kwargs)
        return
    kwargs.pop("weights_only", None)
    save(trainer, filepath, False, *args[1:], **kwargs)
    if ranks.is_first() and not hooks._adoption:
        fit_saves.record(trainer, hooks._call, filepath)


def _reset_fit(reset: Any, loop: Any) -> None:
    """Begin a new epoch if the saved one had ended, which Lightning skips with `max_steps`."""
    epochs = loop.epoch_progress.current
    ended = epochs.processed == epochs.ready and loop.epoch_loop.batch_progress.is_last_batch
    if (hooks := _hooks(loop.trainer)) and hooks._continues and ended:
        # The base class's setter, since the loop's own does not let it be false.
        vars(type(loop).__mro__[-2])["restarting"].fset(loop, False)
    reset(loop)


def _end_epoch(end: Any, loop: Any) -> None:
    """Save only after the epoch's schedulers have stepped, which is after every hook."""
    if (hooks := _hooks(loop.trainer)) and hooks._continues:
        loop._restarting = False  # or ReduceLROnPlateau misses the epoch that was resumed
    end(loop)
    if hooks:
        hooks._save_if_asked(loop.trainer)


def _start_fit(start: Any, loop: Any) -> None:
    start(loop)
    if hooks := _hooks(loop.trainer):
        hooks._position.start_fit(loop._data_fetcher)


def _start_epoch(start: Any, loop: Any, fetcher: Any) -> None:
    start(loop, fetcher)
    if hooks := _hooks(loop.trainer):
        hooks._position.start_epoch(loop.trainer, fetcher)


def _start_validation(reset: Any, loop: Any) -> None:
    if (hooks := _hooks(loop.trainer)) and hooks._fitting:
        hooks._position.start_validation(loop.trainer)
    reset(loop)


def _check_time(check: Any, timer: Any, trainer: Any) -> None:
    """Turn the end of `max_time` into a stop request, so that it is not taken for a success."""
    if not ((hooks := _hooks(trainer)) and hooks._stops_at_max_time(trainer)):
        check(timer, trainer)
        return
    early, trainer.should_stop = trainer.should_stop, False
    check(timer, trainer)
    if trainer.should_stop and ranks.is_first():
        hooks._stops.ask()
    trainer.should_stop = early


def _hooks(trainer: Any) -> Hooks | None:
    return next((each for each in trainer.callbacks if isinstance(each, Hooks)), None)


def _is_complete(trainer: Any) -> bool:
    is_early = any(map(_has_stopped_early, trainer.early_stopping_callbacks))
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


def _repeat_validation(checkpoint: Any) -> None:
    """Edit a checkpoint so that a resume repeats the validation from its first batch.

    Lightning resumes a validation only from inside a batch.
    """
    if loops := checkpoint.get("loops"):
        progress = loops["fit_loop"]["epoch_loop.val_loop.batch_progress"]
        done = progress["total"]["completed"]
        progress["total"].update(ready=done + 1, started=done + 1, processed=done)
        progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)
