"""Counts the steps and the phases of Hugging Face's Trainer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dunscaith.hooks import settings, tally, traits
from dunscaith.hooks.wrapping import wrapped


@contextmanager
def counted(trainer: Any, is_stock: bool) -> Iterator[None]:
    """Count during a call of `train`.

    A subclass's own loop may call no callback, so until one is called its steps are left to `loop`.
    """
    if not settings.read() or (tally.current and tally.current.owner is trainer):
        yield
        return
    name = traits.digest(type(trainer.model).__name__, trainer.args.output_dir)
    with tally.counting(name, trainer, is_stock) as count, ExitStack() as wrappers:

        def begin(on_train_begin: Any, args: Any, state: Any, *rest: Any, **more: Any) -> Any:
            count.begin(state.global_step, state.max_steps)
            count.show()
            return on_train_begin(args, state, *rest, **more)

        def end_step(on_step_end: Any, args: Any, state: Any, *rest: Any, **more: Any) -> Any:
            count.step(state.global_step)
            return on_step_end(args, state, *rest, **more)

        def evaluate(run: Any, *args: Any, **kwargs: Any) -> Any:
            with count.phase(tally.EVALUATION):
                return run(*args, **kwargs)

        def save(run: Any, *args: Any, **kwargs: Any) -> None:
            with count.phase(tally.SAVE):
                run(*args, **kwargs)
            if not trainer.args.save_only_model:
                count.saved()

        for owner, method, wrapper in (
            (trainer.callback_handler, "on_train_begin", begin),
            (trainer.callback_handler, "on_step_end", end_step),
            (trainer, "_evaluate", evaluate),
            (trainer, "_save_checkpoint", save),
        ):
            wrappers.enter_context(wrapped(owner, method, wrapper))
        yield
