"""Gives a member the `__main__` of the program that submitted it, without rerunning the program.

The functions and classes of `__main__` are pickled by value. A process pool and Hydra's `_target_`
look them up by name, and a spawned process imports the program's file.
"""

import io
import marshal
import pickle
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

# The most bytes, beyond the task's own, that a definition unused by the task may pickle to.
LARGEST_EXTRA = 1 << 20


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """Keep the file's name in code, for tracebacks. cloudpickle 3.1.3 drops it."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _PicklerByName(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        name = value.__qualname__ if isinstance(value, FunctionType | type) else ""
        if getattr(value, "__module__", "") == "__main__" and _in_main(name) is value:
            return NotImplemented
        return super().reducer_override(value)


def _in_main(name: str) -> object:
    return vars(sys.modules["__main__"]).get(name)


def dump_beside_main(value: object) -> bytes:
    """Pickle a value that is to be read after `load_with_main`.

    What `__main__` defines is pickled by name, since a copy of a class would lose its globals.
    """
    _PicklerByName(file := io.BytesIO()).dump(value)
    return file.getvalue()


def dump_with_main(value: object) -> bytes:
    """Pickle a value, and after it what `__main__` defines, so that both share their objects."""
    main, pickler = sys.modules["__main__"], _Pickler(file := io.BytesIO())
    pickler.dump(value)
    spec = getattr(main, "__spec__", None)
    pickler.dump(("__spec__", spec and ModuleSpec(spec.name, None)))
    pickler.dump(("__file__", getattr(main, "__file__", None)))
    defined = [
        (name, each)
        for name, each in vars(main).items()
        if isinstance(each, FunctionType | type) and each.__module__ == "__main__"
    ]
    # What the value uses goes first, since one of the others may not be readable.
    used, largest = pickler.memo.copy(), file.tell() + LARGEST_EXTRA
    for entry in sorted(defined, key=lambda entry: id(entry[1]) not in used):
        with suppress(Exception):
            # A trial, since a failure would leave the shared pickler unusable.
            if len(cloudpickle.dumps(entry)) <= largest:
                pickler.dump(entry)
    return file.getvalue()


def load_with_main(file: IO[bytes]) -> Any:
    """Read the value, and put the program's `__main__` in place of this process's own."""
    unpickler, main = pickle.Unpickler(file), ModuleType("__main__")
    value = unpickler.load()
    with suppress(Exception):  # the end of the file, or something that the value does not use
        while True:
            setattr(main, *unpickler.load())
    # multiprocessing reads a spawned process's results by the second name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return value
