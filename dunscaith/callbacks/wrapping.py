"""Changes a framework's methods, where it has no hook for a callback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For good, and once. `wrapper` gets the original before the call's own arguments."""
    original = getattr(owner, name)
    if getattr(original, "dunscaith", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["dunscaith"] = wrapper
    setattr(owner, name, wrapped)


@contextmanager
def replaced(instance: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    own = vars(instance)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)
