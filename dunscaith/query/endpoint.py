"""Finds the address of a job's server, and tests whether the server answers."""

import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from threading import Timer
from typing import NamedTuple

from dunscaith.errors import RecordError
from dunscaith.records.record import Record
from dunscaith.records.secrets import server_key

TIMEOUT = 3
MOST_BYTES = 4 << 20
# vLLM requires its API key for GUARDED_PATH, and for none of SIDE_PATHS.
GUARDED_PATH, SIDE_PATHS = "/v1/models", ("/invocations", "/pause", "/tokenize")
REFUSALS = (401, 403)


class Answer(NamedTuple):
    status: int
    text: str


def ask(address: str, path: str, key: str | None = None) -> Answer | None:
    """Send a GET to HOST:PORT, bypassing any proxy. Return None if no answer comes."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with closing(HTTPConnection(address, timeout=TIMEOUT)) as connection:
            connection.request("GET", path, headers=headers)
            with connection.sock.dup() as connected:
                (timer := Timer(TIMEOUT, _hang_up, [connected])).start()
                try:
                    response = connection.getresponse()
                    text = response.read(MOST_BYTES).decode(errors="replace")
                finally:
                    timer.cancel()
            return Answer(response.status, text)
    except (OSError, HTTPException, ValueError, OverflowError):
        return None


def _hang_up(connected: socket.socket) -> None:
    """End a slow response, since the socket's own timeout starts again with each byte."""
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)


def is_ready(answer: Answer | None) -> bool:
    """Tell whether a server is up. A loading server answers 503, and a 404 counts as up."""
    return answer is not None and answer.status < 500


def ready_address(record: Record) -> str | None:
    """Return the address of the running attempt's server, if the server answers now."""
    state, server = record.state, record.job.server
    if server is None or state.finished or state.attempt.claim is None:
        return None
    address = record.disk.tail(record.paths.attempt(state.attempt.number).endpoint, 300).strip()
    return address if address and is_ready(ask(address, server.probe, gate_key(record))) else None


def gate_key(record: Record) -> str | None:
    """Return the key that a probe needs to pass the job's gate. Only the owner can read it."""
    with suppress(OSError, RecordError):
        return server_key(record) if record.job.server and record.job.server.gated else None
    return None


def unguarded_paths(address: str) -> list[str] | None:
    """List the paths for which other hosts need no key. None means that the server did not say."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        # A gate never listens on 127.0.0.1. Only a server that listens on every address also
        # answers on 127.0.0.2.
        if socket.gethostbyname(host) == "127.0.0.1":
            address = f"127.0.0.2:{port}"
            try:
                socket.create_connection(("127.0.0.2", int(port)), TIMEOUT).close()
            except ConnectionRefusedError:
                return []
    if (main := ask(address, GUARDED_PATH)) is None:
        return None
    answers = {path: ask(address, path) for path in SIDE_PATHS}
    served = [
        p for p, answer in answers.items() if answer and answer.status not in (*REFUSALS, 404)
    ]
    return served if main.status in REFUSALS else [GUARDED_PATH, *served]
