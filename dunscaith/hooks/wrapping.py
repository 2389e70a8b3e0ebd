"""Changes a framework's methods, where it has no hook for a callback."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from dunscaith.hooks.channel import UnsupportedError


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method permanently, unless `wrapper` already wraps it.

    `wrapper` gets the original method before the call's own arguments.
    """
    original = getattr(owner, name)
    if getattr(original, "dunscaith", None) is wrapper:
        return
    if isinstance(original, (MethodType, _OnInstance)):
        setattr(owner, name, _OnInstance(original, wrapper))
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(method)["dunscaith"] = wrapper
    setattr(owner, name, method)


class _OnInstance:
    """A wrapped method of one object, which can still be pickled, as for a DataLoader's workers."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self.dunscaith = original, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.dunscaith(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap a method of a class, an instance or a module for the time of the block."""
    before = vars(owner).get(name)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def is_older(version: str, other: str) -> bool:
    first, second = ([*map(int, re.findall(r"\d+", each)[:3])] for each in (version, other))
    return first < second


def check_known(package: str, version: str, least: str, next_major: str) -> None:
    """Raise UnsupportedError unless the hooks know this version's private methods."""
    if is_older(version, least) or not is_older(version, next_major):
        raise UnsupportedError(
            f"they know {package} from {least} to before {next_major}, and this is {version}"
        )


def wrap_all(*changes: tuple[Any, str, Callable[..., Any]]) -> None:
    """Wrap all of these methods, or none if one is missing."""
    for owner, name, wrapper in [each for each in changes if getattr(each[0], each[1])]:
        wrap(owner, name, wrapper)


def require_version(package: str, version: str, least: str) -> None:
    """Refuse a framework that is older than the oldest whose private methods are known here."""
    if is_older(version, least):
        raise RuntimeError(
            f"SaveOnStop needs {package} {least} or later to resume exactly, and this is "
            f"{version}; upgrade {package}, or train without the callback"
        )


@contextmanager
def replaced(instance: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes of an instance for the time of the block."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
