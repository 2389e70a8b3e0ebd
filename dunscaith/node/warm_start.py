"""The shim's side of a warm start, in which a restart reuses imports that were done beforehand.

During the previous attempt a *standby* (`node.standby`) has started a *waiting process*, which is
an interpreter that has done the imports. The shim asks the standby for that process's address, and
starts a *stand-in* (`runtime/stand_in.py`), which hands the command over to that process.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from threading import Thread

from dunscaith.node import processes
from dunscaith.node.protocol import COLD, WARM, Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# Seconds for a standby's answer.
STANDBY_TIMEOUT = 3


class WarmStart:
    def __init__(self, config: Config, place: Place) -> None:
        self.config, self.place = config, place
        self._connection: socket.socket | None = None

    def stand_in_argv(self, environment: dict[str, str], pipe: str) -> list[str]:
        """Return the argv of runtime/stand_in.py, which goes between the setup and the image."""
        preload, notes = self.config["preload"], os.path.dirname(self.config["logs"])
        settings = {"pipe": pipe, "node": self.place.node, **self._ask_standby()}
        settings |= {"coldNote": os.path.join(notes, COLD), "warmNote": os.path.join(notes, WARM)}
        settings |= {"observed": preload["observed"], "entersImage": bool(self.config["entrance"])}
        settings["resumeArgs"] = preload["resumeArgs"]
        if self.config["setup"]:
            settings["setUp"] = (
                _through_pipe(environment),
                f"{preload['setUp']}{self.place.number}.json",
            )
        return [sys.executable, "-I", "-S", "-Xutf8", preload["standIn"], json.dumps(settings)]

    def _ask_standby(self) -> Json:
        """Return the address of the waiting process, or under "cold" the reason that none fits."""
        try:
            self._connection = connection = connect(address_of(self.config, self.place))
            connection.sendall(json.dumps(self.config["preload"]["revision"]).encode() + b"\n")
            with connection.makefile() as answers:
                answer: Json = json.loads(answers.readline())
        except (OSError, ValueError):
            return {"cold": "no process was waiting"}
        if "pid" in answer:
            processes.standbys.add(answer["pid"])
        return answer


def library_path_line() -> str:
    """Return a shell line that lets this Python start after a `module purge`.

    It restores the shim's LD_LIBRARY_PATH, and the stand-in puts the setup's back.
    """
    own = os.environ.get("LD_LIBRARY_PATH", "").replace("'", r"'\''")
    theirs = "${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH}"
    return f"export DISPATCH_LIBRARIES=\"{theirs}\" LD_LIBRARY_PATH='{own}'"


def address_of(config: Config, place: Place) -> str:
    """Return the standby's abstract socket address, which needs no file and dies with it."""
    return f"\0{config['preload']['name']}-{place.local}"


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(STANDBY_TIMEOUT)
    connection.connect(address)
    if not is_same_user(connection):
        raise PermissionError(address)
    return connection


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer is this user, since anyone can bind or reach an abstract socket."""
    return peer_of(connection)[1] == os.getuid()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the process id and the user id at the other end of a Unix socket."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = memoryview(peer).cast("I")
    return pid, uid


def _through_pipe(environment: dict[str, str]) -> str:
    """Return a path from which the variables can be read once, so that no file has the secrets."""
    reading, writing = os.pipe()

    def write() -> None:
        with open(writing, "w") as pipe:
            json.dump(environment, pipe)

    Thread(target=write, daemon=True).start()
    return f"/proc/{os.getpid()}/fd/{reading}"
