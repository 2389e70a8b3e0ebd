"""Reads and sets the random number generators that training draws from, in plain JSON types."""

from __future__ import annotations

import array
import ctypes
import marshal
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
    return unpack(pack(generators))


def pack(generators: Sequence[Any] = ()) -> bytes:
    """Return that state in few bytes, quickly enough for every step."""
    version, keys, gauss = random.getstate()
    of_numpy = None
    if numpy := sys.modules.get("numpy"):
        name, numbers, *rest = numpy.random.get_state()
        of_numpy = (name, numbers.tobytes(), *rest)
    tensors = (each.get_state() for each in _of_torch(generators))
    of_torch = [ctypes.string_at(each.data_ptr(), each.numel()) for each in tensors]
    return marshal.dumps((version, array.array("I", keys).tobytes(), gauss, of_numpy, of_torch))


def unpack(data: bytes) -> State:
    version, keys, gauss, of_numpy, of_torch = marshal.loads(data)
    state: State = {"python": (version, tuple(array.array("I", keys)), gauss)}
    if of_numpy:
        state["numpy"] = [of_numpy[0], array.array("I", of_numpy[1]).tolist(), *of_numpy[2:]]
    return state | {"torch": [each.hex() for each in of_torch]}


def restore(state: State, generators: Sequence[Any] = ()) -> None:
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    for each, text in zip(_of_torch(generators), state["torch"]):
        each.set_state(as_tensor(text))


def as_tensor(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")


def _of_torch(others: Sequence[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    cuda = torch.cuda
    gpu = [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []
    return [torch.default_generator, *gpu, *others]
