"""Restores what the resume of Hugging Face's Trainer leaves out."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from contextlib import ExitStack
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, __version__, trainer_utils

from dunscaith.hooks import randomness
from dunscaith.hooks.trainer_saves import Note
from dunscaith.hooks.wrapping import is_older, replaced, wrapped

# Among the ways in which torch restores a tensor. No two may have the same number.
LAST_PRIORITY = 9871


def uneven_epochs(trainer: Any) -> str:
    """Explain why transformers before 4.52 would resume a training at the wrong batch, if it would.

    It rounds an epoch's steps down, so its place in the data is wrong after the first epoch.
    """
    loader = trainer.callback_handler.train_dataloader
    if not (is_older(__version__, "4.52") and trainer_utils.has_length(loader)):
        return ""
    steps, rest = divmod(len(loader), trainer.args.gradient_accumulation_steps)
    if not (steps and rest and trainer.state.max_steps > steps):
        return ""
    return (
        f"transformers {__version__} resumes at the wrong batch unless "
        f"gradient_accumulation_steps divides an epoch's {len(loader)} batches; "
        "change one of the two, or upgrade to transformers 4.52"
    )


def callback_states(trainer: Any) -> dict[str, list[Any]]:
    """Return the callbacks' states, by class name as in `trainer_state.json`."""
    return {name: [each.state() for each in some] for name, some in _stateful(trainer).items()}


def restore_callbacks(trainer: Any, states: dict[str, Any]) -> None:
    """Set the callbacks' attributes, such as the patience that early stopping has used."""
    for name, callbacks in _stateful(trainer).items():
        saved = states.get(name, [])
        # For several callbacks of one class, each save appends to the list.
        latest = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(callbacks, latest):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_stopped_early(trainer: Any) -> bool:
    return any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in trainer.callback_handler.callbacks
        if isinstance(each, EarlyStoppingCallback)
    )


def is_complete(trainer: Any) -> bool:
    return bool(trainer.state.global_step >= trainer.state.max_steps > 0) or has_stopped_early(
        trainer
    )


def finish_step(trainer: Any, checkpoint: str, note: Note, ignored: Any, stack: ExitStack) -> None:
    """Do the evaluation, the save and the epoch's end that were still due at the saved step."""
    control = trainer.control
    ends_epoch = note.end_epoch and (is_at_epoch_end(trainer.state) or control.should_training_stop)
    if not (note.evaluate or note.save or ends_epoch):
        return
    trainer._load_rng_state(checkpoint)
    control.should_evaluate, control.should_save = note.evaluate, note.save
    _evaluate_and_save(trainer, ignored)
    if ends_epoch:
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, trainer.state, control
        )
        _evaluate_and_save(trainer, ignored)
    after = randomness.capture()
    stack.enter_context(replaced(trainer, _load_rng_state=lambda _: randomness.restore(after)))


def keep_the_epochs_order(stack: ExitStack) -> None:
    """Keep the epoch's number when Trainer skips the batches that it has already had.

    An older accelerate, such as 1.10, drops it, and so shuffles a resumed epoch as the first.
    """

    def skip(skip_first_batches: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        rest = skip_first_batches(loader, *args, **kwargs)
        if hasattr(loader, "iteration"):
            rest.iteration = loader.iteration
        return rest

    stack.enter_context(wrapped(sys.modules[Trainer.__module__], "skip_first_batches", skip))


def load_random_numbers(load: Any, checkpoint: Any) -> None:
    """Load the random state, allowing NumPy's arrays in it.

    Without that, transformers 4.46 cannot resume under torch 2.6.
    """
    serialization, numpy = sys.modules["torch"].serialization, sys.modules["numpy"]
    needed = [numpy.empty(0).__reduce__()[0], numpy.ndarray, numpy.dtype, type(numpy.dtype("u4"))]
    if not hasattr(serialization, "safe_globals"):
        load(checkpoint)
        return
    allowed = serialization.get_safe_globals()
    with serialization.safe_globals([each for each in needed if each not in allowed]):
        load(checkpoint)


@functools.cache
def allow_numbered_cpu() -> None:
    """Let torch load to "cpu:0", as transformers up to 5.6 asks for when several ranks resume."""

    def keep(storage: Any, place: str) -> Any:
        return storage if place.startswith("cpu:") else None

    sys.modules["torch"].serialization.register_package(LAST_PRIORITY, lambda _: None, keep)


def take_no_step(trainer: Any, stack: ExitStack) -> None:
    """Empty the training loop, which takes a step before it asks whether training has ended."""
    control = trainer.control
    control.should_log = control.should_evaluate = control.should_save = False
    # transformers 4 has no `_run_epoch`.
    nothing = {"_run_epoch": lambda **_: None, "get_batch_samples": lambda *_: ([], None)}
    stack.enter_context(replaced(trainer, **nothing))
    silent = dict.fromkeys(("on_epoch_begin", "on_epoch_end"), lambda *_: control)
    stack.enter_context(replaced(trainer.callback_handler, **silent))


def is_at_epoch_end(state: Any) -> bool:
    return bool(state.epoch) and float(state.epoch).is_integer()


def _evaluate_and_save(trainer: Any, ignored: Any) -> None:
    trainer.control.should_log = False
    parameters = inspect.signature(Trainer._maybe_log_save_evaluate).parameters
    start_time = [time.time()] if "start_time" in parameters else []
    arguments = (trainer.model_wrapped, trainer._trial, int(trainer.state.epoch), ignored)
    trainer._maybe_log_save_evaluate(None, None, *arguments, *start_time)


def _stateful(trainer: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for each in trainer.callback_handler.callbacks:
        if any(kind.__name__ == "ExportableState" for kind in type(each).__mro__):
            found.setdefault(type(each).__name__, []).append(each)
    return found
