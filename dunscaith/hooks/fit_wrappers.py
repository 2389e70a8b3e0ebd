"""Wraps the parts of Lightning for which it has no hook, and adds the callback to a fit."""

from __future__ import annotations

import functools
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack, nullcontext
from typing import Any

from dunscaith.hooks import (
    adoption,
    asking,
    attempt,
    fit_adoption,
    fit_data,
    fit_saves,
    fit_spare,
    fit_steps,
    ranks,
    rates,
    trackers,
)
from dunscaith.hooks.fit import Hooks, has_stopped_early
from dunscaith.hooks.wrapping import check_known, require_version, wrap_all, wrapped

OLDEST, NEXT_MAJOR = "2.5", "3"

# How often this process has called `fit` for each directory.
_calls: Counter[str] = Counter()
# Whether the script has imported SaveOnStop, which replaces Lightning's handlers in every fit.
_is_imported = False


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
        (loops._TrainingEpochLoop, "advance", _advance),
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
        error = None
        try:
            return run(trainer, model, *args, **kwargs)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if hooks := _hooks(trainer):
                hooks.end_run(error)


def _adopt(trainer: Any, wanted: Any, stack: ExitStack, prepare_data: Any) -> None:
    """Add the callback when the ranks have just met, unless the model has brought it."""
    prepare_data()
    if _hooks(trainer) or not (adopted := fit_adoption.adopt(trainer, wanted)):
        return
    base = next(each for each in type(trainer).__mro__ if "fit" in vars(each) and _package(each))
    hooks = _callback_class(_package(base))()
    hooks.stops = adopted
    trainer.callbacks.append(hooks)
    stack.callback(adopted.close)
    stack.callback(lambda: hooks in trainer.callbacks and trainer.callbacks.remove(hooks))

    configured: rates.Values = []

    def restore(load: Any, chosen: Any = None, *args: Any, **kwargs: Any) -> None:
        if trainer.strategy.restore_checkpoint_after_setup:  # its optimizers come with the model
            configured[:] = rates.configured(trainer.optimizers)
        hooks.spare_path = spare = fit_adoption.spare_path(trainer, adopted)
        load(fit_adoption.resume_point(trainer, adopted, chosen, spare), *args, **kwargs)

    def restore_training(load: Any) -> None:
        values = configured or rates.configured(trainer.optimizers)
        load()
        schedulers = trainer.lr_scheduler_configs
        rates.carry_over(adopted, values, trainer.global_step, trainer.optimizers, schedulers)

    connector = trainer._checkpoint_connector
    stack.enter_context(wrapped(connector, "restore_training_state", restore_training))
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
    spare = None
    if fn == "fit":
        directory = str(fit_saves.home(trainer))
        _calls[directory] += 1
        hooks.call = f"{_calls[directory]} {ckpt_path}"
        # A script may name no checkpoint at first, and the last one when there is one.
        start = "" if not ckpt_path or fit_saves.is_resumed(trainer, ckpt_path) else str(ckpt_path)
        training = (attempt.job_id(), _calls[directory], "" if start == "last" else start)
        hooks.spare_path = spare = fit_spare.path_for(directory, training)
        if ckpt_path != "last" and (own := fit_saves.saved_by(trainer, hooks.call)):
            ckpt_path = own
    found = fit_saves.resume_point(trainer, ckpt_path, choose(connector, fn, ckpt_path, **kwargs))
    return str(spare) if fit_spare.is_newer(spare, found) else found


def _end_resume(end: Any, connector: Any) -> None:
    """Check that all ranks resumed the same step, since each chose before the ranks had met."""
    end(connector)
    if (hooks := _hooks(trainer := connector.trainer)) and hooks.resuming:
        hooks.resuming = False
        if not hooks.adoption:
            fit_saves.forget_at_success(trainer, hooks.call)
        steps = dict(enumerate(ranks.gather(trainer.global_step)))
        attempt.require_one_step(steps, fit_saves.home(trainer))
        if hooks.continues and any(map(has_stopped_early, trainer.early_stopping_callbacks)):
            trainer.should_stop = True


def _save_checkpoint(save: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Save in full what the next attempt resumes, and record which call of `fit` saved it."""
    hooks = _hooks(trainer)
    is_last = hooks and hooks.fitting and fit_saves.is_resumed(trainer, filepath)
    is_partial = not is_last and bool(args[0] if args else kwargs.get("weights_only"))
    if hooks and hooks.adoption:  # first, so that a kill cannot leave a save unknown
        hooks.adoption.note_save(str(filepath), trainer.global_step, weightsOnly=is_partial)
    if is_last:
        kwargs.pop("weights_only", None)
        args = (False, *args[1:])
    spare = hooks and hooks.spare
    with wrapped(trainer.strategy, "save_checkpoint", spare.make_room) if spare else nullcontext():
        save(trainer, filepath, *args, **kwargs)
    if hooks and is_last and ranks.is_first() and not hooks.adoption:
        fit_saves.record(trainer, hooks.call, filepath)
    if hooks and spare and (is_last or (hooks.adoption and not is_partial)):
        spare.note_save()


def _reset_fit(reset: Any, loop: Any) -> None:
    """Begin a new epoch if the saved one had ended, which Lightning skips with `max_steps`."""
    epochs = loop.epoch_progress.current
    ended = epochs.processed == epochs.ready and loop.epoch_loop.batch_progress.is_last_batch
    if (hooks := _hooks(loop.trainer)) and hooks.continues and ended:
        # The base class's setter, since the loop's own does not let it be false.
        vars(type(loop).__mro__[-2])["restarting"].fset(loop, False)
    reset(loop)


def _end_epoch(end: Any, loop: Any) -> None:
    """Save only after the epoch's schedulers have stepped, which is after every hook."""
    if (hooks := _hooks(loop.trainer)) and hooks.continues:
        loop._restarting = False  # or ReduceLROnPlateau misses the epoch that was resumed
    end(loop)
    if hooks:
        hooks.save_if_asked(loop.trainer)


def _start_fit(start: Any, loop: Any) -> None:
    start(loop)
    if hooks := _hooks(loop.trainer):
        hooks.position.start_fit(loop._data_fetcher)


def _start_epoch(start: Any, loop: Any, fetcher: Any) -> None:
    start(loop, fetcher)
    if hooks := _hooks(loop.trainer):
        hooks.position.start_epoch(loop.trainer, fetcher)
        is_over = loop.batch_progress.is_last_batch and not loop._should_check_val_fx(fetcher)
        if hooks.continues and is_over:
            loop._restarting = False  # or Lightning adds a batch to the epoch that was rescued


def _advance(advance: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
    advance(loop, *args, **kwargs)
    if hooks := _hooks(loop.trainer):
        hooks.end_batch(loop.trainer)


def _start_validation(reset: Any, loop: Any) -> None:
    if (hooks := _hooks(loop.trainer)) and hooks.fitting:
        hooks.position.start_validation(loop.trainer)
    reset(loop)


def _check_time(check: Any, timer: Any, trainer: Any) -> None:
    """Turn the end of `max_time` into a stop request, so that it is not taken for a success."""
    if not ((hooks := _hooks(trainer)) and hooks.stops_at_max_time(trainer)):
        check(timer, trainer)
        return
    early, trainer.should_stop = trainer.should_stop, False
    check(timer, trainer)
    if trainer.should_stop and ranks.is_first():
        hooks.stops.ask()
    trainer.should_stop = early


def _hooks(trainer: Any) -> Hooks | None:
    return next((each for each in trainer.callbacks if isinstance(each, Hooks)), None)
