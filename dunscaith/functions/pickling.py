"""Gives a job the `__main__` of the program that submitted it, without rerunning the program.

The functions and classes of `__main__` travel once, by value. After that they are pickled by name,
since unpickling a second copy of a class would rebind its methods to other globals. A process pool
and Hydra's `_target_` look them up by name too, and a spawned process imports the program's file.
"""

import io
import linecache
import marshal
import pickle
import sys
from contextlib import suppress
from functools import reduce
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

# The most bytes, beyond the function's own, that a definition unused by it may pickle to.
LARGEST_EXTRA = 1 << 20

Definitions = dict[str, object]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """Pickle an exception so that its own `__init__`, which may not take `args`, is skipped."""
        kind = type(value)
        is_plain = kind.__reduce__ is BaseException.__reduce__
        is_plain = is_plain and kind.__reduce_ex__ is object.__reduce_ex__
        if is_plain and isinstance(value, BaseException) and type(kind.__init__) is FunctionType:
            return _exception, (kind, value.args), vars(value)
        return super().reducer_override(value)


class _ByValue(_Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._sources: dict[str, _Source] = {}

    def reducer_override(self, value: object) -> object:
        """Keep code's file name and source for tracebacks, since a notebook's cell has no file."""
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        source = self._sources.setdefault(value.co_filename, _Source(value.co_filename))
        return _code, (marshal.dumps(value), source)


class _Source(str):
    """A file's name, whose pickle puts the file's lines into the reader's line cache."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _cache_lines, (str(self), linecache.getlines(str(self)))


class _ByName(_Pickler):
    def __init__(self, file: IO[bytes], used: Definitions) -> None:
        super().__init__(file)
        self._used = used

    def reducer_override(self, value: object) -> object:
        if not (name := _name_in_main(value)):
            return super().reducer_override(value)
        outermost = name.partition(".")[0]
        self._used[outermost] = _in_main(outermost)
        return NotImplemented


class _ByNameOrValue(_Pickler):
    def reducer_override(self, value: object) -> object:
        if not (name := _name_in_main(value)):
            return super().reducer_override(value)
        copy = None
        with suppress(Exception):  # the submitter has the definition, and needs no copy
            copy = _dump_up_to(LARGEST_EXTRA, value)
        return _definition, (name, copy)


class _Bounded(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


def dump_with_main(value: object, used: Definitions) -> bytes:
    """Pickle a value and the `used` definitions, and then the rest of what `__main__` defines."""
    main, pickler = sys.modules["__main__"], _ByValue(file := io.BytesIO())
    spec = getattr(main, "__spec__", None)
    names = {"__spec__": spec and ModuleSpec(spec.name, None), **used}
    if path := getattr(main, "__file__", None):
        names["__file__"] = path
    pickler.dump((value, names))
    defined = [
        (name, each)
        for name, each in list(vars(main).items())
        if isinstance(each, FunctionType | type) and each.__module__ == "__main__"
    ]
    # What the value uses goes first, since one of the others may not be readable.
    seen, largest = pickler.memo.copy(), file.tell() + LARGEST_EXTRA
    for entry in sorted(defined, key=lambda entry: id(entry[1]) not in seen):
        with suppress(Exception):
            if id(entry[1]) not in seen:
                _dump_up_to(largest, entry)  # a trial, since a failure would ruin `pickler`
            pickler.dump(entry)
    return file.getvalue()


def load_with_main(file: IO[bytes]) -> Any:
    """Read the value, and put the program's `__main__` in place of this process's own."""
    unpickler, main = pickle.Unpickler(file), ModuleType("__main__")
    value, names = unpickler.load()
    vars(main).update(names)
    with suppress(Exception):  # the end of the file, or something that the value does not use
        while True:
            setattr(main, *unpickler.load())
    # multiprocessing reads a spawned process's results by the second name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return value


def dump_beside_main(value: object, used: Definitions) -> bytes:
    """Pickle a value that is read after `load_with_main`, and add what it needs to `used`."""
    _ByName(file := io.BytesIO(), used).dump(value)
    return file.getvalue()


def dump_for_submitter(value: object, file: IO[bytes]) -> None:
    """Pickle a job's value so that a reader gets its own classes, or copies if it has none."""
    _ByNameOrValue(file).dump(value)


def _dump_up_to(limit: int, value: object) -> bytes:
    _ByValue(file := _Bounded(limit)).dump(value)
    return file.getvalue()


def _in_main(name: str) -> object:
    with suppress(AttributeError):
        return reduce(getattr, name.split("."), sys.modules["__main__"])
    return None


def _name_in_main(value: object) -> str | None:
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return value.__qualname__ if _in_main(value.__qualname__) is value else None
    return None


# Stored pickles call the functions below by name.


def _exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    return error


def _code(data: bytes, source: None) -> object:
    return marshal.loads(data)


def _cache_lines(name: str, lines: list[str]) -> None:
    if lines and name not in linecache.cache:
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _definition(name: str, copy: bytes | None) -> object:
    if _name_in_main(own := _in_main(name)):
        return own
    if copy is None:
        raise pickle.UnpicklingError(f"this program does not define {name}")
    return pickle.loads(copy)
