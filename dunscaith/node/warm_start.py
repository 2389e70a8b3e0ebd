"""The shim's side of a warm start: it calls its standby, and puts a stand-in before the command."""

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
PATIENCE = 3


class WarmStart:
    def __init__(self, config: Config, place: Place) -> None:
        self.config, self.place = config, place
        self._line: socket.socket | None = None

    def stand_in(self, environment: dict[str, str], pipe: str) -> list[str]:
        """The words that go before the command and its image, and after its setup."""
        preload, notes = self.config["preload"], os.path.dirname(self.config["logs"])
        terms = {"pipe": pipe, "node": self.place.node, **self._call()}
        terms |= {"coldNote": os.path.join(notes, COLD), "warmNote": os.path.join(notes, WARM)}
        terms |= {"observed": preload["observed"], "entersImage": bool(self.config["entrance"])}
        if self.config["setup"]:
            terms["setUp"] = (_offer(environment), f"{preload['setUp']}{self.place.number}.json")
        return [sys.executable, "-I", "-S", "-Xutf8", preload["standIn"], json.dumps(terms)]

    def _call(self) -> Json:
        try:
            self._line = line = dial(address_of(self.config, self.place))
            line.sendall(json.dumps(self.config["preload"]["revision"]).encode() + b"\n")
            with line.makefile() as answers:
                answer: Json = json.loads(answers.readline())
        except (OSError, ValueError):
            return {"cold": "no process was waiting"}
        if "pid" in answer:
            processes.fosters.add(answer["pid"])
        return answer


def own_libraries() -> str:
    """A shell line that lets this Python start after a `module purge`. The stand-in undoes it."""
    own = os.environ.get("LD_LIBRARY_PATH", "").replace("'", r"'\''")
    theirs = "${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH}"
    return f"export DISPATCH_LIBRARIES=\"{theirs}\" LD_LIBRARY_PATH='{own}'"


def address_of(config: Config, place: Place) -> str:
    """A name that needs no file, and goes with its holder."""
    return f"\0{config['preload']['name']}-{place.local}"


def dial(address: str) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.settimeout(PATIENCE)
    line.connect(address)
    if not is_own(line):
        raise PermissionError(address)
    return line


def is_own(line: socket.socket) -> bool:
    """Any user of the node can hold such a name, or call it."""
    peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return memoryview(peer).cast("I")[1] == os.getuid()


def _offer(environment: dict[str, str]) -> str:
    """Returns a path from which they can be read once. They hold secrets, so it is no file's."""
    reading, writing = os.pipe()

    def write() -> None:
        with open(writing, "w") as pipe:
            json.dump(environment, pipe)

    Thread(target=write, daemon=True).start()
    return f"/proc/{os.getpid()}/fd/{reading}"
