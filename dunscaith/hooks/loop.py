"""Counts the steps of any PyTorch loop, through the hook that every optimizer calls.

Where a loop has several optimizers, the steps are those of one of them, the *leader*.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dunscaith.hooks import channel, loop_ledger, randomness, settings, tally, traits
from dunscaith.hooks.wrapping import wrap, wrapped

# An optimizer becomes the leader after so many steps in which the leader has taken none.
STEPS_TO_LEAD = 20
# Sharded training takes a step to make its optimizer's state, and loads the real one afterwards.
# So a loop's place is read again after each of so many steps, and only then does it get an entry.
UNSURE_STEPS = 5

current: Loop | None = None
_challengers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_is_off = False
_is_compiling: Callable[[], bool] = bool


class Loop:
    def __init__(self, optimizer: Any, steps_before: int, is_first: bool) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.leader, self._parameter = weakref.ref(optimizer), weakref.ref(parameters[0])
        self.shape, model = tuple(parameters[0].shape), traits.shapes(parameters)
        self.tally, self.thread = tally.Tally(model), threading.get_ident()
        self.saves, self._steps = loop_ledger.Saves(self.tally, model), steps_before
        self._evaluation = ExitStack()
        self._owners: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        # A program may fit thousands of small things, so a later loop gets an entry at a save.
        self._is_placed, self._needs_entry = False, is_first
        # How many checkpoints had been loaded by its last step, and its steps before the last load.
        self._loads = self._steps_before_load = 0

    @property
    def _has_loaded(self) -> bool:
        return len(loop_ledger.loaded) > self._loads

    def step(self, optimizer: Any) -> None:
        self._steps += 1
        if self.tally.is_in(tally.EVALUATION):  # it trains in evaluation mode
            self.tally.abandon_phase()
            self._evaluation.close()
        if self._steps <= UNSURE_STEPS or not self._is_placed or self._has_loaded:
            self._find_place(optimizer)
        self.tally.step(self.tally.last + 1)
        self._loads = len(loop_ledger.loaded)
        self.saves.settle()
        if self._steps >= UNSURE_STEPS and self._needs_entry:
            self._needs_entry = False
            self.saves.open()

    def finish(self) -> None:
        """Note that another loop has begun, to which the loads since the last step belong."""
        self._evaluation.close()
        if self.tally.is_shown:
            self.saves.finish()
            del loop_ledger.loaded[: self._loads]

    def begin_evaluation(self, module: Any) -> None:
        """Count the time as evaluation, until this module trains again, if it is the model."""
        if module not in self._owners:
            self._owners[module] = any(each is self._parameter() for each in module.parameters())
        if not self._owners[module] or not self.tally.is_in(tally.STEP):
            return

        def train(set_mode: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
            result = set_mode(subject, *args, **kwargs)
            if not _is_compiling() and subject is module and subject.training:
                self.tally.enter(tally.STEP)
                self._evaluation.close()
            return result

        self.tally.enter(tally.EVALUATION)
        # Wrapping this for good would slow down a loop that calls it for each module at each step.
        self._evaluation.enter_context(wrapped(_torch().nn.Module, "train", train))

    def _find_place(self, optimizer: Any) -> None:
        """Work out the step that was resumed, from the optimizer's own count or else the load."""
        count = int(optimizer.state.get(self._parameter(), {}).get("step", 0))
        if self._is_placed and self._has_loaded:
            self._steps_before_load = self._steps - 1
        resumed = loop_ledger.loaded[-1] if loop_ledger.loaded else 0
        last = max(count, resumed + self._steps - self._steps_before_load)
        if not self._is_placed or last > self.tally.last + 1:
            taken = 1 if self._is_placed else self._steps
            self.tally.begin(last - taken)
            self.tally.step(last - 1)
        self._is_placed = True
        if self._steps > 1 or self.tally.first:
            self.tally.show()


def adapt(torch: Any) -> None:
    global _is_compiling
    _is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _is_compiling)
    randomness.note_default_seed()
    module = sys.modules["torch.optim.optimizer"]
    if not hasattr(module, "register_optimizer_step_post_hook"):
        raise channel.UnsupportedError(
            f"they need torch 2.0 or later, and this is {torch.__version__}"
        )
    module.register_optimizer_step_post_hook(_after_step)
    wrap(torch.nn.Module, "eval", _eval)
    wrap(torch.autograd, "backward", _backward)
    os.register_at_fork(after_in_child=_forget)


def is_watching() -> bool:
    """Tell whether steps and saves are ours to see: in no framework's training, and not traced."""
    if _is_compiling():
        return False
    return not (_is_off or (tally.current and tally.current.is_counting))


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _is_off
    if not is_watching():
        return
    try:
        _count(optimizer)
    except Exception as error:
        _is_off = True
        channel.stand_aside("this loop", error)


def _count(optimizer: Any) -> None:
    global current, _is_off
    if current is None:
        _is_off = settings.read() is None
        current = None if _is_off else Loop(optimizer, 0, is_first=True)
    elif current.leader() is optimizer:
        _challengers.clear()
    else:
        steps = _challengers[optimizer] = _challengers.get(optimizer, 0) + 1
        if steps < (STEPS_TO_LEAD if current.leader() else 2):
            return
        current.finish()
        current = Loop(optimizer, steps - 1, is_first=not current.tally.is_shown)
    if current:
        current.step(optimizer)


def _eval(set_mode: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    result = set_mode(module, *args, **kwargs)
    if is_watching() and current and current.thread == threading.get_ident():
        with channel.standing_aside("evaluations"):
            current.begin_evaluation(module)
    return result


def _backward(backward: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_compiling() and tally.latest:
        tally.latest.end_forward()
    return backward(*args, **kwargs)


def _forget() -> None:
    global current
    current = None


def _torch() -> Any:
    return sys.modules["torch"]
