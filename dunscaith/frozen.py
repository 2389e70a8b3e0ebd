"""The decorator of the immutable dataclasses, which every command defines by the dozen."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Do as `dataclass(frozen=True)` does, but leave it to mypy to forbid assignments.

    That compiles six methods for each class, which would be a tenth of the time of `status`.
    """
    cls.__doc__ = cls.__doc__ or cls.__name__  # or a signature would be worked out for it
    for name, method in (("__eq__", _equals), ("__hash__", _hash), ("__repr__", _repr)):
        if name not in vars(cls):
            setattr(cls, name, method)
    return dataclass(eq=False, repr=False)(cls)


def _compared(self: Any) -> tuple[object, ...]:
    return tuple(getattr(self, each.name) for each in fields(self) if each.compare)


def _equals(self: Any, other: object) -> Any:
    return _compared(self) == _compared(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_compared(self))


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
