"""An interpreter that has imported the job's `preload`, and waits to become the program.

A standby starts it, with JSON instructions on stdin, and it forks. The child does the imports, and
runs the program when a stand-in hands over. The parent runs `keeper.py`. Each of torchrun's workers
is such a pair too, with imports of its own, so that no two share a random seed.

This runs in the job's own Python, which may be as old as 3.9, and in its image.
"""

from __future__ import annotations

import sys

# Python puts this script's folder first on its path, where our files could hide standard modules.
HAS_OWN_FOLDER = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
if HAS_OWN_FOLDER:
    del sys.path[0]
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
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

    from dunscaith.runtime.sitecustomize import is_editable, stamp
    from dunscaith.runtime.warm_check import WarmCheck

    Json = dict[str, Any]
else:  # The job's Python has no dunscaith. keeper.py imports these names from here.
    _shared = runpy.run_path(os.path.join(os.path.dirname(__file__), "sitecustomize.py"))
    digest, is_editable, stamp = _shared["digest"], _shared["is_editable"], _shared["stamp"]
    _shared = runpy.run_path(os.path.join(os.path.dirname(__file__), "warm_check.py"))
    WarmCheck, READ_AT_START = _shared["WarmCheck"], _shared["READ_AT_START"]
    variable_obstacle, path_obstacle = _shared["variable_obstacle"], _shared["path_obstacle"]

GPU = re.compile(r"/dev/(nvidia|kfd|dri/|accel/)")
OOM_SCORE = "/proc/self/oom_score_adj"
MAX_DESCRIPTORS = 250


def native(text: str) -> str:
    """Convert text from a message, which is UTF-8, to this Python's file system encoding."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def sibling(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), name)


def open_files() -> dict[int, str]:
    links = {int(number): f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")}
    return {number: os.readlink(link) for number, link in links.items() if os.path.exists(link)}


def receive(connection: socket.socket) -> tuple[Json, list[int]]:
    """Receive file descriptors and then a line of JSON."""
    files = socket.recv_fds(connection, 1, MAX_DESCRIPTORS)[1]
    with connection.makefile() as text:
        return json.loads(text.readline()), files


def send(connection: socket.socket, message: object, files: list[int] | None = None) -> None:
    if files is not None:
        socket.send_fds(connection, [b" "], files)
    connection.sendall(json.dumps(message).encode() + b"\n")


class Target:
    """The user's script or module, which is not read before the hand-over."""

    def __init__(self, instructions: Json) -> None:
        self.module, self.script = instructions["module"], native(instructions["script"])
        if instructions["isCommand"]:
            self.script = shutil.which(self.script) or self.script

    @property
    def folder(self) -> str:
        """Return the directory that Python would put first on its path for this program."""
        return os.getcwd() if self.module else os.path.dirname(os.path.realpath(self.script))

    def set_arguments(self, arguments: list[str]) -> None:
        arguments = [*map(native, arguments)]
        sys.argv[:] = ["-m" if self.module else self.script, *arguments]
        # What follows the interpreter and its flags.
        self.argv = (["-m", self.module] if self.module else [self.script]) + arguments

    def run(self) -> None:
        """Run the program as `__main__`, as the interpreter would."""
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[sys.orig_argv.index(__file__) :] = self.argv
        if self.module:
            runpy._run_module_as_main(self.module)  # type: ignore[attr-defined]
            return
        path = os.path.join(os.getcwd(), self.script)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        scope = vars(sys.modules["__main__"])
        scope.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


def import_and_trace(name: str, files: set[str]) -> Json:
    """Import a module, and return the variables that it read and the modules that it looked for.

    The files that it read are added to `files`.
    """
    plain, sought, is_over, given = type(os.environ), set[str](), False, set(os.environ)
    # The variables that each instruction has read.
    reads: dict[object, set[str]] = {}

    class Environment(plain):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> str:
            if (caller := sys._getframe(1)).f_code.co_name != "__iter__":
                place = None if caller.f_code.co_name == "get" else (caller.f_code, caller.f_lasti)
                reads.setdefault(place, set()).add(name)
            return plain.__getitem__(self, name)

    class Finder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            sought.add(name.partition(".")[0])

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = not is_over and event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY
        if is_read and not isinstance(arguments[0], int):
            files.add(os.path.abspath(os.fsdecode(arguments[0])))

    os.environ.__class__ = Environment
    sys.meta_path.insert(0, finder := Finder())
    sys.addaudithook(audit)
    importlib.import_module(name)
    os.environ.__class__, is_over = plain, True
    sys.meta_path.remove(finder)
    modules = {each: source_of(sys.modules.get(each)) for each in sought}
    # A copy of all the variables, as fsspec makes and as is made for a child, does not count.
    variables = {
        x for place, names in reads.items() if not (place and given <= names) for x in names
    }
    return {"variables": [*variables], "modules": modules}


def source_of(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, types.ModuleType) else None


def set_oom_score(score: str) -> None:
    with suppress(OSError), open(OOM_SCORE, "w") as file:
        file.write(score)


def import_ahead(instructions: Json, target: Target) -> Json:
    """Import the modules, and return what the keeper needs to judge whether that was safe."""
    for name in {each.partition(".")[0] for each in sys.modules.keys() - AT_START}:
        found = importlib.machinery.PathFinder.find_spec(name, [target.folder])
        if HAS_OWN_FOLDER and found and found.origin and name not in sys.builtin_module_names:
            sys.exit(f"your {name} has the name of a module of Python's own")
    if HAS_OWN_FOLDER:
        sys.path.insert(0, target.folder)
    main = types.ModuleType("__main__")
    vars(main).update({key: OWN[key] for key in ("__builtins__", "__annotations__") if key in OWN})
    sys.modules["__main__"] = main
    target.set_arguments(instructions["arguments"])
    path, read = [os.path.abspath(each) for each in sys.path], set[str]()
    uses = {name: import_and_trace(name, read) for name in dict.fromkeys(instructions["modules"])}
    files = open_files()
    if any(map(GPU.match, files.values())):
        sys.exit("a module of preload opens a GPU when it is imported")
    sources = [each for each in read if is_editable(each) and not each.endswith(".pyc")]
    sources += filter(None, map(source_of, [*sys.modules.values()]))
    stamps = {each: stamp(each) for each in sources}
    return {"uses": uses, "path": path, "files": [*files], "stamps": stamps}


def inherit(request: Json, files: list[int], limits: Json) -> None:
    """Take over the stand-in's open files, variables, umask, limits and CPUs.

    `limits` are this process's from before the imports, so a limit that they have set is kept.
    """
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


def await_hand_over(instructions: Json, connection: socket.socket, output: IO[bytes]) -> Target:
    """Do the imports, wait for the keeper's request, and return the program, ready to run."""
    os.setsid()
    for number in (1, 2):
        os.dup2(output.fileno(), number)
    with open(OOM_SCORE) as file:
        score = file.read()
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits, target = {kind: resource.getrlimit(kind) for kind in kinds}, Target(instructions)
    # If the job has no memory to spare for these imports, the kernel is to kill this process.
    set_oom_score("1000")
    ready = import_ahead(instructions, target)
    set_oom_score("1000" if instructions["yields"] else score)
    ready["files"] = [
        each for each in ready["files"] if each not in (connection.fileno(), output.fileno())
    ]
    send(connection, ready, [])
    request, files = receive(connection)
    set_oom_score(score)
    with connection, output:
        output.seek(0)
        printed = output.read()
    inherit(request, files, limits)
    os.write(2, printed)
    if instructions["workers"]:
        os.environ["DISPATCH_WORKER_STAND_IN"] = sibling("stand_in.py")
        terms = {**request["terms"], "worker": True, "setUp": None}
        os.environ["DISPATCH_WORKER_TERMS"] = json.dumps(terms)
    importlib.invalidate_caches()
    count = len(instructions["arguments"]) + request["terms"].get("resumeArgs", 0)
    target.set_arguments(request["argv"][len(request["argv"]) - count :])
    if not instructions["workers"]:
        WarmCheck(ready["uses"], request, [sys.executable, *instructions["flags"], *target.argv])
    return target


def hide_own_frames() -> None:
    """Leave this file's frames out of the traceback of the exception that is being raised."""
    hook = sys.excepthook

    def show(kind: Any, error: BaseException, frames: Any) -> None:
        while frames and frames.tb_frame.f_globals is OWN:
            frames = frames.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def main() -> None:
    with open(0, closefd=False) as stdin:
        instructions = json.load(stdin)
    (ours, theirs), output = socket.socketpair(), tempfile.TemporaryFile()  # noqa: SIM115
    if child := os.fork():
        theirs.close()
        runpy.run_path(sibling("keeper.py"))["keep"](instructions, child, ours, output)
    ours.close()
    target = await_hand_over(instructions, theirs, output)
    try:
        target.run()
    except BaseException:
        hide_own_frames()
        raise


if __name__ == "__main__":
    OWN, OWN_MODULE = globals(), sys.modules["__main__"]
    main()
