"""A proxy in front of a server that listens on loopback: python -I -S gate.py PORT ADDRESS...

It listens on the same port at each of these addresses, and lets a request through only if it bears
the key, which is the first line of stdin. A server that has bound those addresses itself gets no
gate. The shim starts it.
"""

import asyncio
import hmac
import re
import resource
import sys
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress
from functools import partial

# In seconds: between polls for the server, and for a client to send a request's head.
POLL_INTERVAL, CLIENT_TIMEOUT = 0.2, 30
UNAUTHORIZED = (
    b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Bearer\r\nContent-Type: application/json\r\n"
    b'Connection: close\r\nContent-Length: 24\r\n\r\n{"error":"Unauthorized"}'
)
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


async def run_gate(key: bytes, port: int, addresses: list[str]) -> None:
    """Wait until the server listens, and then serve on every address that is free."""
    while (server := await _connect(port)) is None:
        await asyncio.sleep(POLL_INTERVAL)
    server[1].close()
    gates = []
    for address in addresses:
        with suppress(OSError):
            gates.append(await asyncio.start_server(partial(_serve, key, port), address, port))
    await asyncio.gather(*(gate.serve_forever() for gate in gates))


def admit(key: bytes, head: bytes) -> bytes | None:
    """Return the request's head to pass on, or None if it lacks the key.

    The head asks the server to close the connection, so that no second request goes unchecked.
    """
    given = re.search(rb"\r\nauthorization:[ \t]*bearer +(\S+)[ \t]*\r\n", head, re.IGNORECASE)
    if not (given and hmac.compare_digest(given[1], key)):
        return None
    if re.search(rb"\r\nupgrade:[ \t]*websocket", head, re.IGNORECASE):
        return head
    kept = re.sub(rb"\r\nconnection:[^\r]*", b"", head, flags=re.IGNORECASE)
    return kept.removesuffix(b"\r\n") + b"Connection: close\r\n\r\n"


async def _serve(key: bytes, port: int, client: StreamReader, reply: StreamWriter) -> None:
    with closing(reply), suppress(OSError, EOFError, asyncio.LimitOverrunError):
        head = admit(key, await asyncio.wait_for(client.readuntil(b"\r\n\r\n"), CLIENT_TIMEOUT))
        if head is None or (server := await _connect(port)) is None:
            reply.write(BAD_GATEWAY if head else UNAUTHORIZED)
            reply.write_eof()
            # Closing with the body unread would reset the connection, and lose the answer.
            await asyncio.wait_for(_relay(client, None), CLIENT_TIMEOUT)
            return
        answer, request = server
        with closing(request):
            request.write(head)
            sending = asyncio.create_task(_relay(client, request))
            await _relay(answer, reply)
            sending.cancel()


async def _connect(port: int) -> tuple[StreamReader, StreamWriter] | None:
    for loopback in ("127.0.0.1", "::1"):
        with suppress(OSError):
            return await asyncio.open_connection(loopback, port)
    return None


async def _relay(source: StreamReader, sink: StreamWriter | None) -> None:
    """Copy a stream and its EOF, from which a server learns that its client has given up."""
    with suppress(OSError):
        while block := await source.read(1 << 16):
            if sink:
                sink.write(block)
                await sink.drain()
    with suppress(OSError):
        if sink:
            sink.write_eof()


if __name__ == "__main__":
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    asyncio.run(run_gate(sys.stdin.buffer.readline().strip(), int(sys.argv[1]), sys.argv[2:]))
