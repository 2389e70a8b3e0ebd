"""An interpreter that has imported the job's `preload`, and waits for the go from a stand-in.

It reads its orders on stdin, and forks. The child imports, and later becomes the program. The
parent becomes its keeper. Each of torchrun's workers is such a pair too, with imports of its own,
so that no two share a random seed.

This runs in the job's own Python, which may be as old as 3.9, and in its image.
"""

from __future__ import annotations

import sys

# In the folder that Python has put first, this release's files could hide those of the library.
HAS_OWN_FOLDER = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
del sys.path[: int(HAS_OWN_FOLDER)]
AT_START = set(sys.modules)

import fcntl
import importlib.machinery
import json
import os
import re
import resource
import runpy
import shutil
import socket
import tempfile
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

    Json = dict[str, Any]

GPU = re.compile(r"/dev/(nvidia|kfd|dri/|accel/)")
OOM_SCORE = "/proc/self/oom_score_adj"
MOST_FILES = 250


def native(text: str) -> str:
    """Orders and requests are in UTF-8 whatever this Python's own encoding is."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def sibling(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), name)


def open_files() -> dict[int, str]:
    links = {int(number): f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")}
    return {number: os.readlink(link) for number, link in links.items() if os.path.exists(link)}


def receive(line: socket.socket) -> tuple[Json, list[int]]:
    files = socket.recv_fds(line, 1, MOST_FILES)[1]
    with line.makefile() as text:
        return json.loads(text.readline()), files


def send(line: socket.socket, message: object, files: list[int] | None = None) -> None:
    if files is not None:
        socket.send_fds(line, [b" "], files)
    line.sendall(json.dumps(message).encode() + b"\n")


def stamps(paths: list[str]) -> list[float | None]:
    return [os.path.getmtime(each) if os.path.exists(each) else None for each in paths]


class Target:
    """The script or the module, which is not read before the go."""

    def __init__(self, orders: Json) -> None:
        self.module, self.script = orders["module"], native(orders["script"])
        if orders["isCommand"]:
            self.script = shutil.which(self.script) or self.script

    @property
    def folder(self) -> str:
        """What Python puts first on its path."""
        return os.getcwd() if self.module else os.path.dirname(os.path.realpath(self.script))

    def take_arguments(self, arguments: list[str]) -> None:
        words = [*map(native, arguments)]
        sys.argv[:] = ["-m" if self.module else self.script, *words]
        if hasattr(sys, "orig_argv"):
            python = sys.orig_argv[: sys.orig_argv.index(__file__)]
            self.orig_argv = (
                python + (["-m", self.module] if self.module else [self.script]) + words
            )

    def run(self) -> None:
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[:] = self.orig_argv
        if self.module:
            runpy._run_module_as_main(self.module)  # type: ignore[attr-defined]
            return
        path = os.path.join(os.getcwd(), self.script)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        scope = vars(sys.modules["__main__"])
        scope.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


@contextmanager
def noting_reads(names: set[str]) -> Iterator[None]:
    """Of single variables. A copy of them all is for some other process."""
    plain = type(os.environ)

    class Noting(plain):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> str:
            if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):
                names.add(name)
            return plain.__getitem__(self, name)

    os.environ.__class__ = Noting
    yield
    os.environ.__class__ = plain


def set_oom_score(score: str) -> None:
    with suppress(OSError), open(OOM_SCORE, "w") as file:
        file.write(score)


def own_sources() -> list[str]:
    """Of all that has been imported, what is edited in place rather than installed."""
    modules = (each for each in [*sys.modules.values()] if type(each) is types.ModuleType)
    paths = (vars(each).get("__file__") for each in modules)
    library = os.path.dirname(os.__file__) + os.sep
    return [p for p in paths if p and not (p.startswith(library) or "-packages/" in p)]


def import_ahead(orders: Json, target: Target) -> Json:
    """Returns what the keeper needs to judge a request."""
    for name in {each.partition(".")[0] for each in sys.modules.keys() - AT_START}:
        found = importlib.machinery.PathFinder.find_spec(name, [target.folder])
        if HAS_OWN_FOLDER and found and found.origin and name not in sys.builtin_module_names:
            sys.exit(f"your {name} has the name of a module of Python's own")
    sys.path[:0] = [target.folder] * HAS_OWN_FOLDER
    main = types.ModuleType("__main__")
    vars(main).update({key: OWN[key] for key in ("__builtins__", "__annotations__") if key in OWN})
    sys.modules["__main__"] = main
    target.take_arguments(orders["arguments"])
    with noting_reads(read := set[str]()):
        modules = [importlib.import_module(name) for name in orders["modules"]]
    files = open_files()
    if any(map(GPU.match, files.values())):
        sys.exit("a module of preload opens a GPU when it is imported")
    sources = [str(each.__file__) for each in modules if getattr(each, "__file__", None)]
    sources += own_sources()
    return {"read": [*read], "files": [*files], "sources": sources, "stamps": stamps(sources)}


def take_on(request: Json, files: list[int], limits: Json) -> None:
    """All that a process inherits, but its parent. `limits` are those from before the imports."""
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["files"] + files) + 1) for each in files]
    for each in files:
        os.close(each)
    for number, each in zip(request["files"], aside):
        os.dup2(each, number)
        os.close(each)
    for name, value in request["variables"].items():
        os.environ.pop(native(name), None)
        os.environ.update({} if value is None else {native(name): native(value)})
    os.umask(request["umask"])
    for kind, limit in request["limits"]:
        with suppress(OSError, ValueError):
            if tuple(limit) != limits[kind]:
                resource.setrlimit(kind, limit)
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):
            os.sched_setaffinity(int(thread), request["cpus"])


def wait(orders: Json, line: socket.socket, output: IO[bytes]) -> Target:
    """Returns at the go."""
    os.setsid()
    for number in (1, 2):
        os.dup2(output.fileno(), number)
    with open(OOM_SCORE) as file:
        score = file.read()
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits, target = {kind: resource.getrlimit(kind) for kind in kinds}, Target(orders)
    # If the job has no memory to spare for these imports, the kernel is to kill this process.
    set_oom_score("1000")
    ready = import_ahead(orders, target)
    set_oom_score("1000" if orders["yields"] else score)
    ready["files"] = [
        each for each in ready["files"] if each not in (line.fileno(), output.fileno())
    ]
    send(line, ready, [])
    request, files = receive(line)
    set_oom_score(score)
    with line, output:
        output.seek(0)
        printed = output.read()
    take_on(request, files, limits)
    os.write(2, printed)
    if orders["workers"]:
        os.environ["DISPATCH_WORKER_STAND_IN"] = sibling("stand_in.py")
        terms = {**request["terms"], "worker": True, "setUp": None}
        os.environ["DISPATCH_WORKER_TERMS"] = json.dumps(terms)
    importlib.invalidate_caches()
    target.take_arguments(request["argv"][len(request["argv"]) - len(orders["arguments"]) :])
    return target


def hide_own_frames() -> None:
    """From the traceback of the exception that is on its way up."""
    hook = sys.excepthook

    def show(kind: Any, error: BaseException, frames: Any) -> None:
        while frames and frames.tb_frame.f_globals is OWN:
            frames = frames.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def main() -> None:
    with open(0, closefd=False) as stdin:
        orders = json.load(stdin)
    (ours, theirs), output = socket.socketpair(), tempfile.TemporaryFile()  # noqa: SIM115
    if child := os.fork():
        theirs.close()
        runpy.run_path(sibling("keeper.py"))["keep"](orders, child, ours, output)
    ours.close()
    target = wait(orders, theirs, output)
    try:
        target.run()
    except BaseException:
        hide_own_frames()
        raise


if __name__ == "__main__":
    OWN, OWN_MODULE = globals(), sys.modules["__main__"]
    main()
