"""Where a job's server listens, and whether it answers."""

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
# vLLM asks its key for the first, and for none of the others.
GUARDED_PATH, SIDE_PATHS = "/v1/models", ("/invocations", "/pause", "/tokenize")
REFUSALS = (401, 403)


class Answer(NamedTuple):
    status: int
    text: str


def ask(address: str, path: str, key: str | None = None) -> Answer | None:
    """`address` is HOST:PORT. It is asked directly, whatever proxy the environment names."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with closing(HTTPConnection(address, timeout=TIMEOUT)) as connection:
            connection.request("GET", path, headers=headers)
            with connection.sock.dup() as line:
                (timer := Timer(TIMEOUT, _hang_up, [line])).start()
                try:
                    response = connection.getresponse()
                    text = response.read(MOST_BYTES).decode(errors="replace")
                finally:
                    timer.cancel()
            return Answer(response.status, text)
    except (OSError, HTTPException, ValueError, OverflowError):
        return None


def _hang_up(line: socket.socket) -> None:
    """The socket's own time-out starts again with each byte."""
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def is_ready(answer: Answer | None) -> bool:
    """A server that is still loading says 503, and one with no such path says 404."""
    return answer is not None and answer.status < 500


def ready_address(record: Record) -> str | None:
    """The address of the running attempt's server, if it answers now."""
    state, server = record.state, record.job.server
    if server is None or state.finished or state.attempt.claim is None:
        return None
    address = record.disk.tail(record.paths.attempt(state.attempt.number).endpoint, 300).strip()
    return address if address and is_ready(ask(address, server.probe, gate_key(record))) else None


def gate_key(record: Record) -> str | None:
    """What a probe has to bear, to get past a gate. Only the job's owner can read it."""
    with suppress(OSError, RecordError):
        return server_key(record) if record.job.server and record.job.server.gated else None
    return None


def unguarded_paths(address: str) -> list[str] | None:
    """List the paths for which other hosts need no key. None means that the server did not say."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        # No gate stands at this address. Only a server that listens everywhere has the next too.
        if socket.gethostbyname(host) == "127.0.0.1":
            address = f"127.0.0.2:{port}"
            try:
                socket.create_connection(("127.0.0.2", int(port)), TIMEOUT).close()
            except ConnectionRefusedError:
                return []
    if (main := ask(address, GUARDED_PATH)) is None:
        return None
    answers = {path: ask(address, path) for path in SIDE_PATHS}
    served = [path for path, it in answers.items() if it and it.status not in (*REFUSALS, 404)]
    return [GUARDED_PATH] * (main.status not in REFUSALS) + served
