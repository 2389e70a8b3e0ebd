"""Shows the node's shim how this process trains, and says when the hooks stand aside.

The process keeps its figures in a file in memory, which it hands to the shim once. So a step costs
one write and wakes nobody, and the last step is known even after a kill. `node.rank` reads it.
"""

from __future__ import annotations

import array
import marshal
import os
import select
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dunscaith.hooks import settings

# So many of the latest trainings and notes are shown, since they have to fit into a heartbeat.
MOST_SHOWN, LONGEST_NOTE = 6, 300
CONNECT_TIMEOUT = 2
# The version of `marshal` that every Python reads.
VERSION = 2
# Where the file has the pulse that `watch` writes.
PULSE_OFFSET = 1 << 15
# What the shim sends, and the answers to a request for a rescue: one at once, and one at its end.
STOP, RESCUE = b"s", b"r"
BUSY, SAVED, UNSAVED = b"b", b"y", b"n"

trainings: deque[dict[str, Any]] = deque(maxlen=MOST_SHOWN)
_notes: deque[str] = deque(maxlen=MOST_SHOWN)
# The file and the connection, and the process that has opened them.
_file: Any = None
_connection: socket.socket | None = None
_owner = 0


class UnsupportedError(Exception):
    """A reason to stand aside that is no fault of the hooks."""


def show() -> None:
    """Write the figures. A fork that has only inherited them shows nothing."""
    _write((tuple(trainings), tuple(_notes)), 0)


def show_pulse(pulse: dict[str, Any]) -> None:
    _write(pulse, PULSE_OFFSET)


def _write(value: Any, offset: int) -> None:
    if is_connected():
        try:  # noqa: SIM105, since this runs at every step
            os.pwrite(_file.fileno(), marshal.dumps(value, VERSION), offset)
        except OSError:
            pass


def is_connected() -> bool:
    return bool(_file) and _owner == os.getpid()


def connect() -> None:
    """Hand this process's file to the shim, unless that has been tried."""
    global _file, _connection, _owner
    found = settings.read()
    if _owner == os.getpid() or not found:
        return
    if _owner:  # the figures are a parent's
        trainings.clear()
    _file, _owner = None, os.getpid()
    with suppress(OSError):
        file = tempfile.TemporaryFile(dir="/dev/shm", buffering=0)  # noqa: SIM115
        _connection = socket.socket(socket.AF_UNIX)
        _connection.settimeout(CONNECT_TIMEOUT)
        _connection.connect(f"\0{found.socket}")
        descriptor = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
        _connection.sendmsg([b" "], [descriptor])
        _connection.setblocking(False)
        _file = file


def receive(seconds: float) -> bytes | None:
    """Return what the shim sends within some seconds, or None if it is gone."""
    with suppress(OSError, ValueError):
        if _connection:
            poll = select.poll()
            poll.register(_connection, select.POLLIN)
            return (_connection.recv(64) or None) if poll.poll(seconds * 1000) else b""
    return None


def send(message: bytes) -> None:
    with suppress(OSError):
        if _connection:
            _connection.send(message, socket.MSG_NOSIGNAL)


def note(text: str) -> None:
    """Have `status` show a sentence about the hooks."""
    text = " ".join(text.split()).encode(errors="replace").decode()[:LONGEST_NOTE]
    if text not in _notes:
        _notes.append(text)
        connect()
        show()


def stand_aside(subject: str, error: BaseException) -> None:
    reason = str(error) if isinstance(error, UnsupportedError) else f"an error of theirs: {error!r}"
    note(f"they stand aside for {subject}: {reason}")


@contextmanager
def standing_aside(subject: str) -> Iterator[None]:
    """Turn an error of the hooks' own into a note. The block must not call the program's code."""
    try:
        yield
    except Exception as error:
        stand_aside(subject, error)


def say(message: str) -> None:
    print(f"dunscaith: {message}", file=sys.stderr, flush=True)
