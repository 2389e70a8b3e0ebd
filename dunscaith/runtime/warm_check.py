"""Turns a warm start into a cold one if the program takes another path to its imports this time.

A start is warm because the last cold one changed nothing that the preloaded modules read. But a
script may set a variable only after an out-of-memory error, or once it has a checkpoint.

`waiting.py` runs this in the job's own Python, which may be as old as 3.9.
"""

from __future__ import annotations

import builtins
import json
import os
import re
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from dunscaith.runtime.waiting import Json


class WarmCheck:
    """Stands for `__import__` until the program has asked for each of the preloaded modules."""

    def __init__(self, uses: Json, request: Json, argv: list[str]) -> None:
        """`uses` says what each module read and imported. `argv` is the cold start's command."""
        self._pending = {name: use for name, use in uses.items() if use["modules"]}
        self._request, self._argv, self._pid = request, argv, os.getpid()
        self._variables, self._path, self._cwd = dict(os.environ), [*sys.path], os.getcwd()
        self._packages: set[str] = set()
        self._import, builtins.__import__ = builtins.__import__, self

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        names = [*self._pending]
        asked = [at for at, each in enumerate(names) if f"{name}.".startswith(f"{each}.")]
        level = args[3] if len(args) > 3 else kwargs.get("level")
        if asked and not level and os.getpid() == self._pid:
            # A module may import those that were preloaded before it.
            for module in names[: asked[-1] + 1]:
                if (use := self._pending.pop(module, None)) and (change := self._find(module, use)):
                    self._start_cold(change)
                self._packages.add(module.partition(".")[0])
            if not self._pending and builtins.__import__ is self:
                builtins.__import__ = self._import
        return self._import(name, *args, **kwargs)

    def _find(self, module: str, use: Json) -> str | None:
        """Describe a change since the go that this module would have seen in a cold start."""
        is_whole_package = module.partition(".")[0] not in self._packages
        for name, _ in sorted(self._variables.items() ^ os.environ.items()):
            is_read_at_start = is_whole_package and re.fullmatch(self._request["readAtStart"], name)
            if is_read_at_start or name in use["variables"]:
                return f"{name} is set by the script, and was read by the imports"
        for name, origin in use["modules"].items() if sys.path != self._path else ():
            if find_origin(name, sys.path) not in (origin, find_origin(name, self._path)):
                return f"the program changes sys.path, and so finds another {name}"
        return None

    def _start_cold(self, reason: str) -> NoReturn:
        """Go through the stand-in, which records the reason and observes this start too."""
        terms = {**self._request["terms"], "cold": reason, "setUp": None, "entersImage": False}
        stand_in = os.path.join(os.path.dirname(__file__), "stand_in.py")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os.chdir(self._cwd)
        argv = [sys.executable, "-I", "-S", "-Xutf8", stand_in, json.dumps(terms), *self._argv]
        os.execve(sys.executable, argv, self._variables)


def find_origin(name: str, path: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, path)
    return spec.origin if spec else None
