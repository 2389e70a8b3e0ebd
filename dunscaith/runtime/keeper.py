"""The parent of a waiting process. It judges the stand-in's request, and reports the child's end.

`waiting.py` runs this after its fork, in the job's own Python, which may be as old as 3.9.
"""

from __future__ import annotations

import ast
import json
import os
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, NoReturn

    from dunscaith.runtime.sitecustomize import digest, stamp
    from dunscaith.runtime.waiting import Json, Target, native, receive, send, sibling
    from dunscaith.runtime.warm_check import find_origin
else:
    from __main__ import Target, digest, find_origin, native, receive, send, sibling, stamp

# Read by the loader, the interpreter or a library's compiled code, where no reading can be seen.
READ_AT_START = re.compile(
    r"PATH|HOME|TMPDIR|LANG|TZ|PYTHON(?!_EXEC).*|.*_VISIBLE_DEVICES|(LC|LD|MALLOC|GLIBC|OMP|GOMP"
    r"|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|TORCH|PYTORCH|GLOG|CUDA|TF|XLA)_.*|SLURM_STEP_GPUS"
)


def first_environment() -> dict[str, str]:
    with open("/proc/self/environ", encoding="utf-8", errors="surrogateescape", newline="") as file:
        return dict(each.partition("=")[::2] for each in file.read().split("\0") if each)


def changes(old: Json, new: Json) -> Json:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def entered(outside: Json) -> Json:
    """The variables as enter.sh would make them, short of the image's own."""
    carriers = {name for name in outside if name.startswith("DISPATCH_ENTER_")}
    carried = (outside[name].partition("=")[::2] for name in carriers if name[-1].isdecimal())
    return {name: outside[name] for name in outside.keys() - carriers} | dict(carried)


def changed_files(stamps: Json) -> list[str]:
    return [path for path, then in stamps.items() if stamp(path) != then]


def read_notes(terms: Json, rank: str) -> Json:
    """Read what `sitecustomize.py` noted at this rank's last cold start. It may be nothing."""
    for attempt in range(terms["attempt"] - 1, 0, -1):
        path = os.path.join(native(terms["attempts"]), str(attempt), terms["name"] + rank)
        try:
            with open(path, encoding="ascii") as file:
                return dict(ast.literal_eval(file.read()))
        except FileNotFoundError:
            continue
        except (OSError, SyntaxError, TypeError, ValueError):
            break
    return {}


def obstacle_of_order(notes: Json, ready: Json) -> str | None:
    """Say why it would matter that the modules were imported before the program's first line."""
    if not notes:
        return "no cold start of it has been observed"
    lines: list[bytes] = []
    with suppress(OSError), open(notes["script"], "rb") as file:
        lines = file.readlines()[: notes["lines"]]
    edited = [notes["script"]] * (digest(lines) != notes["digest"])
    if edited := edited + changed_files(notes["stamps"]):
        return f"{edited[0]} has changed, and the program reads it before its imports"
    for name in notes["unreached"]:
        if ready["uses"][name]["variables"]:
            return f"the last cold start did not come as far as importing {name}"
    for kind, value, ahead, has_whole_package in notes["changes"]:
        uses = [ready["uses"][name] for name in ahead]
        found = {name: origin for each in uses for name, origin in each["modules"].items()}
        if kind == "variable":
            name, setter = value
            is_read = any(name in each["variables"] for each in uses)
            # What a package such as NumPy sets for itself, it has set in the waiting process too.
            if setter not in found and (
                is_read or (has_whole_package and READ_AT_START.fullmatch(name))
            ):
                return f"{name} is set by the script, and was read by the imports"
        if kind == "place" and has_whole_package:
            return "the program changes its directory or its arguments before its imports"
        if kind == "module" and value in found.keys() - {name.split(".")[0] for name in ahead}:
            return f"the program may change {value} before its imports, which use it"
        for name in found if kind == "path" and value != ready["path"] else ():
            if find_origin(name, value) not in (found[name], find_origin(name, ready["path"])):
                return f"the program changes sys.path, and so finds another {name}"
    return None


class Keeper:
    def __init__(self, orders: Json, child: int, line: socket.socket, output: IO[bytes]) -> None:
        self.orders, self.child, self.line, self.output = orders, child, line, output
        self.target = Target(orders)
        self.folder = self.target.folder

    def serve(self) -> bool:
        """Returns whether the child has had the go, and has ended."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self.orders['address']}")
            listener.listen()
            owner = None
            while owner != os.getuid():
                stand_in = listener.accept()[0]
                peer = stand_in.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, owner, _ = struct.unpack("3i", peer)
        request, files = receive(stand_in)
        request["rank"] = request["variables"].get("RANK", "")
        request["variables"] = self._changes(request["variables"])
        reason = self._obstacle(request) if pid else "its image has process ids of its own"
        send(stand_in, {"cold": reason} if reason else {"pid": self.child})
        # A stand-in that has given up waiting for this answer starts the command itself.
        if reason or not stand_in.recv(1):
            return False
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        send(self.line, {**request, "readAtStart": READ_AT_START.pattern}, files)
        for each in files:
            os.close(each)
        threading.Thread(target=self._share_fate, args=[stand_in], daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])
        self.child = 0
        send(stand_in, code)
        return True

    def end(self) -> None:
        with suppress(ProcessLookupError):
            if self.child:
                os.kill(self.child, signal.SIGKILL)
                os.killpg(self.child, signal.SIGKILL)

    def _share_fate(self, stand_in: socket.socket) -> None:
        with suppress(OSError):
            stand_in.recv(1)
        self.end()

    def _changes(self, wanted: Json) -> Json:
        if outside := self.orders.get("outside"):
            return changes(entered(outside), entered(wanted))
        return changes(first_environment(), wanted)

    def _obstacle(self, request: Json) -> str | None:
        """Why the program could tell this start from a cold one."""
        if os.waitid(os.P_PID, self.child, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            self.output.seek(0)
            last = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"the waiting process has died{': ' * bool(last)}{last[:300]}"
        if not select.select([self.line], [], [], 0)[0]:
            return "its imports were not finished"
        ready = receive(self.line)[0]
        read = {name for each in ready["uses"].values() for name in each["variables"]}
        for name in sorted(request["variables"]):
            if name in read or READ_AT_START.fullmatch(name):
                return f"{name} has changed, and was read by the imports"
        if {*request["cpus"]} != os.sched_getaffinity(0):
            return "it is bound to other processors than its imports were"
        if changed := changed_files(ready["stamps"]):
            return f"a module of preload has changed on disk, or a file that it read: {changed[0]}"
        if not self.orders["workers"]:
            notes = read_notes(request["terms"]["observed"], request["rank"])
            if reason := obstacle_of_order(notes, ready):
                return reason
        return self._obstacle_of_place(request, ready["files"])

    def _obstacle_of_place(self, request: Json, files: list[int]) -> str | None:
        target, cwd = self.target, native(request["cwd"])
        with suppress(OSError):
            if self.orders.get("outside") or os.path.samefile(".", cwd):
                if taken := {*files}.intersection(request["files"]) - {0, 1, 2}:
                    return f"the imports have taken file descriptor {min(taken)}"
                is_source = not target.script.endswith((".pyc", ".pyz", ".zip"))
                if not (target.module or (is_source and os.path.isfile(target.script))):
                    return f"{target.script} is not a file of Python source"
                if target.folder == self.folder:
                    return None
        return "its directory is no longer the same"


def start_worker(orders: Json) -> None:
    """With the variables that torchrun is expected to give it."""
    own = {k: v for k, v in os.environ.items() if not k.startswith("DISPATCH_WORKER_")}
    argv = [orders["program"] or sys.executable, *orders["flags"], sibling("waiting.py")]
    environment = {**orders["defaults"], **own, **orders["variables"]}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=environment).stdin or sys.exit() as pipe:
        pipe.write(json.dumps(orders).encode())


def keep(orders: Json, child: int, line: socket.socket, output: IO[bytes]) -> NoReturn:
    keeper, served = Keeper(orders, child, line, output), False
    try:
        for each in orders["workers"]:
            start_worker(each)
        served = keeper.serve()
    finally:
        keeper.end()
    os._exit(not served)
