"""Reads and sets the random number generators that training draws from, in plain JSON types."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from typing import Any

State = dict[str, Any]

_default_seed = 0


def note_default_seed() -> None:
    global _default_seed
    _default_seed = sys.modules["torch"].initial_seed()


def own_seed() -> int | None:
    """Return the seed that the script has given torch, if it has given one."""
    seed = sys.modules["torch"].initial_seed()
    return None if seed == _default_seed else int(seed)


def capture(generators: Sequence[Any] = ()) -> State:
    """Return the state of Python's, NumPy's and torch's generators, and of these others."""
    state: State = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    state["torch"] = [bytes(each.get_state().tolist()).hex() for each in _of_torch(generators)]
    return state


def restore(state: State, generators: Sequence[Any] = ()) -> None:
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    torch = sys.modules["torch"]
    for each, text in zip(_of_torch(generators), state["torch"]):
        each.set_state(torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu"))


def _of_torch(others: Sequence[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    cuda = torch.cuda
    gpu = [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []
    return [torch.default_generator, *gpu, *others]
