"""Tells whether one rank holds all of a training's state, and whether that state is whole."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dunscaith.hooks import ranks

# Bytes of buffers that are copied at each step. Larger ones, such as quantized weights, are fixed.
MOST_COPIED = 64 << 20
# How many parameters are sampled, and how many values of each.
SAMPLED, VALUES = 6, 16


def is_replicated(model: Any, optimizers: Iterable[Any]) -> bool:
    """Tell whether every rank has the same weights and optimizer. `model` has all its wrappers."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    inner = (getattr(each, "optimizer", each) for each in optimizers)
    if any(hasattr(each, "consolidate_state_dict") or hasattr(each, "averager") for each in inner):
        return False
    if is_sharded(model) or {each.device.type for each in model.parameters()} - {"cpu", "cuda"}:
        return False
    return ranks.is_alone() or (
        isinstance(model, sys.modules["torch"].nn.parallel.DistributedDataParallel)
        and model.process_group.size() == ranks.count()
        and not model.parameters_to_ignore
    )


def is_sharded(model: Any) -> bool:
    kinds = {type(each).__name__ for each in (*model.modules(), *model.parameters())}
    return not kinds.isdisjoint(("DTensor", "FullyShardedDataParallel", "DeepSpeedEngine"))


def is_diverged(module: Any, optimizers: Iterable[Any]) -> bool:
    """Tell whether any rank is seen to have a value that is not finite. All must call this."""
    is_seen = False
    with suppress(Exception):  # a sharding library's optimizer may keep its state elsewhere
        is_seen = not is_finite(module, optimizers)
    return bool(ranks.largest(int(is_seen)))


def is_finite(module: Any, optimizers: Iterable[Any]) -> bool:
    """Check this rank's trained weights and its optimizers' states."""
    torch = sys.modules["torch"]
    states = (state for each in optimizers for state in getattr(each, "state", {}).values())
    values = [value for state in states if isinstance(state, dict) for value in state.values()]
    values += (each for each in module.parameters() if each.requires_grad)
    local = (getattr(each, "_local_tensor", each) for each in values)
    # A quantized optimizer's subclasses may lack the operation.
    plain = (each for each in local if type(each) in (torch.Tensor, torch.nn.Parameter))
    floats = (each.detach() for each in plain if each.is_floating_point() and each.numel())
    # Unlike `isfinite`, this needs no memory, which may be what has run out.
    ends = (
        torch.aminmax(each) for each in floats if each.element_size() > 1 and not each.is_sparse
    )
    return all(low.isfinite() and high.isfinite() for low, high in ends)


def copied(value: Any) -> Any:
    """Copy the dictionaries and lists of a state, but not its tensors."""
    if type(value) is dict:
        return {key: copied(each) for key, each in value.items()}
    return [copied(each) for each in value] if type(value) is list else value


class Model:
    """The parts of a model and its optimizers that each step's `Snapshot` looks at."""

    def __init__(self, module: Any, optimizers: Callable[[], Iterable[Any]]) -> None:
        self.module, self.optimizers = module, optimizers
        every = list(module.parameters())
        trained = [each for each in every if each.requires_grad] or every
        # The first and the last are both there, so that a change which is half done shows.
        self.sampled = [*trained[:: max(len(trained) // SAMPLED, 1)], *trained[-1:]]
        self.gpu = next((each.device for each in trained if each.is_cuda), None)
        found = [
            (buffer.numel() * buffer.element_size(), owner, name)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and name not in owner._non_persistent_buffers_set
        ]
        self.buffers, total = [], 0
        for size, owner, name in sorted(found, key=lambda each: each[0]):
            if (total := total + size) <= MOST_COPIED:
                self.buffers.append((owner, name))

    def sample(self) -> list[Any]:
        return [each.detach().as_strided(*_first_values(each)).clone() for each in self.sampled]


class Snapshot:
    """What the next forward pass or an evaluation may change, as it is after a step."""

    def __init__(self, model: Model) -> None:
        self._model, self._sample = model, model.sample()
        self._buffers = [getattr(owner, name).detach().clone() for owner, name in model.buffers]
        # A scheduler may change these after an evaluation.
        self._groups = [
            [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
            for each in model.optimizers()
        ]
        cuda = sys.modules["torch"].cuda
        self._taken = model.gpu and cuda.current_stream(model.gpu).record_event()

    def is_unchanged(self) -> bool:
        """Tell whether the weights are still the step's, and not an average for an evaluation."""
        return all(now.equal(then) for now, then in zip(self._model.sample(), self._sample))

    def is_finite(self) -> bool:
        """Check the weights and the optimizers. A buffer may hold an infinity, as a mask does."""
        has_nan = any(each.isnan().any() for each in self._buffers)
        return is_finite(self._model.module, self._model.optimizers()) and not has_nan

    def optimizer_state(self, index: int, state: dict[str, Any]) -> dict[str, Any]:
        """Put the step's learning rates into an optimizer's `state_dict`."""
        groups = zip(state["param_groups"], self._groups[index])
        return {**state, "param_groups": [{**now, **then} for now, then in groups]}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Let this thread read the step's state, while the training's own thread goes on.

        On a GPU it gets a new stream, since the training's waits behind a collective.
        """
        thread, cuda = threading.get_ident(), sys.modules["torch"].cuda

        def substitute(name: str, buffer: Any) -> Any:
            def hook(module: Any, state: Any, prefix: str, metadata: Any) -> None:
                if threading.get_ident() == thread and prefix + name in state:
                    state[prefix + name] = buffer

            return hook

        with ExitStack() as stack:
            for (owner, name), buffer in zip(self._model.buffers, self._buffers):
                stack.callback(owner._register_state_dict_hook(substitute(name, buffer)).remove)
            if self._taken:
                cuda.set_device(self._model.gpu)
                (stream := cuda.Stream()).wait_event(self._taken)
                stack.enter_context(cuda.stream(stream))
            yield


def _first_values(tensor: Any) -> tuple[tuple[int], tuple[int]]:
    """Return the size and the stride of a view of a tensor's first values, in any layout."""
    return (min(tensor.numel(), VALUES),), (1,)
