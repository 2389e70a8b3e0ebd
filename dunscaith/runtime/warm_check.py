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
import time
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    Json = dict[str, Any]

# Variables that the loader, the interpreter or compiled code reads, which Python cannot trace.
READ_AT_START = re.compile(
    r"PATH|HOME|TMPDIR|LANG|TZ|PYTHON(?!_EXEC).*|.*_VISIBLE_DEVICES|(LC|LD|MALLOC|GLIBC|OMP|GOMP"
    r"|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|TORCH|PYTORCH|GLOG|CUDA|TF|XLA)_.*|SLURM_STEP_GPUS"
)
# After one of these audit events, or a file opened for writing, a program must not start again.
EFFECTS = ("os.exec", "os.fork", "os.remove", "os.rename", "os.system", "socket.", "subprocess.")
# Nor after so many seconds, by when it may have written in a way that raises no audit event.
RESTART_TIMEOUT = 30


class WarmCheck:
    """Replaces `__import__` until the program has imported each of the preloaded modules."""

    def __init__(self, uses: Json, request: Json, argv: list[str]) -> None:
        """`uses` says what each module read and imported. `argv` is the cold start's command."""
        self._pending = {name: use for name, use in uses.items() if use["modules"]}
        self._request, self._argv, self._pid = request, argv, os.getpid()
        self._variables, self._path, self._cwd = dict(os.environ), [*sys.path], os.getcwd()
        self._packages: set[str] = set()
        self._has_acted, self._began = False, time.monotonic()
        sys.addaudithook(self._audit)
        self._import, builtins.__import__ = builtins.__import__, self

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("globals", "locals", "fromlist", "level"), args), **kwargs)
        wanted = [f"{name}.{each}." for each in given.get("fromlist") or [""]]
        names = [*self._pending]
        asked = [
            at for at, each in enumerate(names) if any(w.startswith(f"{each}.") for w in wanted)
        ]
        if asked and not given.get("level") and os.getpid() == self._pid:
            # A module may import those that were preloaded before it.
            for module in names[: asked[-1] + 1]:
                if (use := self._pending.pop(module, None)) and (
                    change := self._obstacle(module, use)
                ):
                    self._start_cold(change)
                self._packages.add(module.partition(".")[0])
            if not self._pending and builtins.__import__ is self:
                builtins.__import__ = self._import
        return self._import(name, *args, **kwargs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._has_acted or not self._pending:
            return
        if event == "open":
            is_named = not isinstance(arguments[0], int) and "__pycache__" not in str(arguments[0])
            self._has_acted |= is_named and arguments[2] & os.O_ACCMODE != os.O_RDONLY
        elif event.startswith(EFFECTS) and "__pycache__" not in str(arguments[:1]):
            self._has_acted = True

    def _obstacle(self, module: str, use: Json) -> str | None:
        """Describe a change since the hand-over that a module would have seen in a cold start."""
        is_whole_package = module.partition(".")[0] not in self._packages
        for name, _ in sorted(self._variables.items() ^ os.environ.items()):
            if obstacle := variable_obstacle(name, use["variables"], is_whole_package):
                return obstacle
        return path_obstacle(use["modules"], self._path, sys.path)

    def _start_cold(self, reason: str) -> NoReturn:
        """Start again through the stand-in, which records the reason and observes that start.

        If the program may have had an effect already, raise an error instead.
        """
        if self._has_acted or time.monotonic() - self._began > RESTART_TIMEOUT:
            self._forget_the_cold_start()
            raise RuntimeError(f"this start is warm, but {reason}; the next start is cold")
        settings = {**self._request["terms"], "cold": reason, "setUp": None, "entersImage": False}
        stand_in = os.path.join(os.path.dirname(__file__), "stand_in.py")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os.chdir(self._cwd)
        argv = [sys.executable, "-I", "-S", "-Xutf8", stand_in, json.dumps(settings), *self._argv]
        os.execve(sys.executable, argv, self._variables)

    def _forget_the_cold_start(self) -> None:
        """Write empty notes, which the next attempt's keeper finds first, so it starts cold."""
        notes = self._request["terms"]["observed"]
        name = notes["name"] + self._request["rank"]
        path = os.path.join(notes["attempts"], str(notes["attempt"]), name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "w").close()


def variable_obstacle(name: str, read: list[str], is_whole_package: bool) -> str | None:
    """Return why it matters that a script sets this variable before an import, if it does.

    `read` has the variables that the import read. Only the first import from a package, for which
    `is_whole_package` is true, is taken to load its compiled code.
    """
    if name in read or (is_whole_package and READ_AT_START.fullmatch(name)):
        return f"{name} is set by the script, and was read by the imports"
    return None


def path_obstacle(origins: Json, old_path: list[str], new_path: list[str]) -> str | None:
    """Return why it matters that a script changes sys.path before an import, if it does.

    `origins` has the file of each module that the import looked for on `old_path`.
    """
    for name, origin in origins.items() if new_path != old_path else ():
        if _find_origin(name, new_path) not in (origin, _find_origin(name, old_path)):
            return f"the program changes sys.path, and so finds another {name}"
    return None


def _find_origin(name: str, path: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, path)
    return spec.origin if spec else None
