"""The parent of a waiting process: it allows or refuses a warm start, and reports the exit code.

`waiting.py` runs this after its fork, in the job's own Python, which may be as old as 3.9. An
*obstacle* is a reason for which the program could tell a warm start from a cold one.
"""

from __future__ import annotations

import ast
import json
import os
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
    from dunscaith.runtime.warm_check import READ_AT_START, path_obstacle, variable_obstacle
else:
    from __main__ import (
        READ_AT_START,
        Target,
        digest,
        native,
        path_obstacle,
        receive,
        send,
        sibling,
        stamp,
        variable_obstacle,
    )


def initial_environment() -> dict[str, str]:
    with open("/proc/self/environ", encoding="utf-8", errors="surrogateescape", newline="") as file:
        return dict(each.partition("=")[::2] for each in file.read().split("\0") if each)


def changes(old: Json, new: Json) -> Json:
    """Return the variables that differ, with their new value or with None if they are unset."""
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def inside_image(outside: Json) -> Json:
    """Return the variables as enter.sh would make them, without the image's own."""
    carriers = {name for name in outside if name.startswith("DISPATCH_ENTER_")}
    carried = (outside[name].partition("=")[::2] for name in carriers if name[-1].isdecimal())
    return {name: outside[name] for name in outside.keys() - carriers} | dict(carried)


def changed_files(stamps: Json) -> list[str]:
    return [path for path, then in stamps.items() if stamp(path) != then]


def read_notes(observed: Json, rank: str) -> Json:
    """Return what `sitecustomize.py` noted at this rank's last cold start, or else {}."""
    for attempt in range(observed["attempt"] - 1, 0, -1):
        path = os.path.join(native(observed["attempts"]), str(attempt), observed["name"] + rank)
        try:
            with open(path, encoding="ascii") as file:
                return dict(ast.literal_eval(file.read()))
        except FileNotFoundError:
            continue
        except (OSError, SyntaxError, TypeError, ValueError):
            break
    return {}


def import_order_obstacle(notes: Json, ready: Json) -> str | None:
    """Return why it would matter that the modules were imported before the program's first line.

    `notes` describes the last cold start, and `ready` the waiting process's imports.
    """
    if not notes:
        return "no cold start of it has been observed"
    lines: list[bytes] = []
    with suppress(OSError), open(notes["script"], "rb") as file:
        lines = file.readlines()[: notes["lines"]]
    edited = [notes["script"]] if digest(lines) != notes["digest"] else []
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
            read = [variable for each in uses for variable in each["variables"]]
            # What a package such as NumPy sets for itself, it has set in the waiting process too.
            if setter not in found and (why := variable_obstacle(name, read, has_whole_package)):
                return why
        if kind == "place" and has_whole_package:
            return "the program changes its directory or its arguments before its imports"
        if kind == "module" and value in found.keys() - {name.split(".")[0] for name in ahead}:
            return f"the program may change {value} before its imports, which use it"
        if kind == "path" and (why := path_obstacle(found, ready["path"], value)):
            return why
    return None


class Keeper:
    def __init__(
        self, instructions: Json, child: int, connection: socket.socket, output: IO[bytes]
    ) -> None:
        self.instructions, self.child, self.connection, self.output = (
            instructions,
            child,
            connection,
            output,
        )
        self.target = Target(instructions)
        self.folder = self.target.folder

    def serve(self) -> bool:
        """Answer one stand-in. If the start is warm, wait for the program's end and return True."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self.instructions['address']}")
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
        send(self.connection, request, files)
        for each in files:
            os.close(each)
        threading.Thread(target=self._kill_when_disconnected, args=[stand_in], daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])
        self.child = 0
        send(stand_in, code)
        return True

    def end(self) -> None:
        with suppress(ProcessLookupError):
            if self.child:
                os.kill(self.child, signal.SIGKILL)
                os.killpg(self.child, signal.SIGKILL)

    def _kill_when_disconnected(self, stand_in: socket.socket) -> None:
        with suppress(OSError):
            stand_in.recv(1)
        self.end()

    def _changes(self, wanted: Json) -> Json:
        """Return how the stand-in's variables differ from those that the imports ran with."""
        if outside := self.instructions.get("outside"):
            return changes(inside_image(outside), inside_image(wanted))
        return changes(initial_environment(), wanted)

    def _obstacle(self, request: Json) -> str | None:
        """Return why this start has to be cold, or None if it may be warm."""
        if os.waitid(os.P_PID, self.child, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            self.output.seek(0)
            last = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"the waiting process has died{': ' if last else ''}{last[:300]}"
        if not select.select([self.connection], [], [], 0)[0]:
            return "its imports were not finished"
        ready = receive(self.connection)[0]
        read = {name for each in ready["uses"].values() for name in each["variables"]}
        for name in sorted(request["variables"]):
            if name in read or READ_AT_START.fullmatch(name):
                return f"{name} has changed, and was read by the imports"
        if {*request["cpus"]} != os.sched_getaffinity(0):
            return "it is bound to other processors than its imports were"
        if changed := changed_files(ready["stamps"]):
            return f"a module of preload has changed on disk, or a file that it read: {changed[0]}"
        if not self.instructions["workers"]:
            observed = request["terms"].get("observed")  # a shim of release 0.2 gives none
            notes = read_notes(observed, request["rank"]) if observed else {}
            if reason := import_order_obstacle(notes, ready):
                return reason
        return self._location_obstacle(request, ready["files"])

    def _location_obstacle(self, request: Json, files: list[int]) -> str | None:
        """Return any obstacle in the directory, the script's path or the open descriptors."""
        target, cwd = self.target, native(request["cwd"])
        with suppress(OSError):
            if self.instructions.get("outside") or os.path.samefile(".", cwd):
                if taken := {*files}.intersection(request["files"]) - {0, 1, 2}:
                    return f"the imports have taken file descriptor {min(taken)}"
                is_source = not target.script.endswith((".pyc", ".pyz", ".zip"))
                if not (target.module or (is_source and os.path.isfile(target.script))):
                    return f"{target.script} is not a file of Python source"
                if target.folder == self.folder:
                    return None
        return "its directory is no longer the same"


def start_worker(instructions: Json) -> None:
    """Start a worker's waiting process, with the variables that torchrun is expected to set."""
    own = {k: v for k, v in os.environ.items() if not k.startswith("DISPATCH_WORKER_")}
    argv = [
        instructions["program"] or sys.executable,
        *instructions["flags"],
        sibling("waiting.py"),
    ]
    environment = {**instructions["defaults"], **own, **instructions["variables"]}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=environment).stdin or sys.exit() as pipe:
        pipe.write(json.dumps(instructions).encode())


def keep(instructions: Json, child: int, connection: socket.socket, output: IO[bytes]) -> NoReturn:
    keeper, served = Keeper(instructions, child, connection, output), False
    try:
        for each in instructions["workers"]:
            start_worker(each)
        served = keeper.serve()
    finally:
        keeper.end()
    os._exit(not served)
