"""Counts the steps and the phases of a Lightning fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dunscaith.hooks import channel, settings, tally, traits
from dunscaith.hooks.wrapping import wrapped


@contextmanager
def counted(trainer: Any, model: Any) -> Iterator[None]:
    """Count during a `fit`."""
    if not settings.read():
        yield
        return
    is_shown = not is_tuning(trainer)
    name, loop = traits.digest(type(model).__name__), trainer.fit_loop
    with tally.counting(name, trainer, True) as count, ExitStack() as wrappers:

        def begin(run: Any) -> None:
            with channel.standing_aside("Lightning's steps"):
                count.begin(trainer.global_step, _total(trainer))
                if is_shown:
                    count.show()
            run()

        def advance(run: Any, *args: Any, **kwargs: Any) -> None:
            run(*args, **kwargs)
            count.step(trainer.global_step)

        def validate(run: Any, *args: Any, **kwargs: Any) -> Any:
            with count.phase(tally.EVALUATION):
                return run(*args, **kwargs)

        def save(run: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
            if count.is_shown:  # a callback saves before `advance` returns
                count.step(trainer.global_step)
            with count.phase(tally.SAVE):
                run(checkpoint, *args, **kwargs)
            if "lr_schedulers" in checkpoint:  # which a save of weights alone lacks
                count.saved()

        for owner, method, wrapper in (
            (loop, "on_run_start", begin),
            (loop.epoch_loop, "advance", advance),
            (loop.epoch_loop.val_loop, "run", validate),
            (trainer.strategy, "save_checkpoint", save),
        ):
            wrappers.enter_context(wrapped(owner, method, wrapper))
        yield


def is_tuning(trainer: Any) -> bool:
    """Tell whether this fit is only the Tuner's search."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def _total(trainer: Any) -> float | None:
    """Return the last step. Lightning counts each optimizer's, and estimates only for one."""
    if len(trainer.optimizers) > 1:
        return trainer.max_steps if trainer.max_steps > 0 else None
    return float(trainer.estimated_stepping_batches)
