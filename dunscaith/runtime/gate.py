"""Stands before a server that listens on loopback: python -I -S gate.py PORT ADDRESS...

It takes the same port on each of these addresses, and lets a request through only if it bears the
key, which is the first line of stdin. A server that has those addresses itself gets no gate.
"""

import asyncio
import hmac
import re
import resource
import sys
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress
from functools import partial

# In seconds: between looks for the server, and for a client to send a request's head.
GLANCE, PATIENCE = 0.2, 30
REFUSAL = (
    b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Bearer\r\nContent-Type: application/json\r\n"
    b'Connection: close\r\nContent-Length: 24\r\n\r\n{"error":"Unauthorized"}'
)
AWAY = b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


async def keep(key: bytes, port: int, addresses: list[str]) -> None:
    while (server := await _connect(port)) is None:
        await asyncio.sleep(GLANCE)
    server[1].close()
    gates = []
    for address in addresses:
        with suppress(OSError):
            gates.append(await asyncio.start_server(partial(_serve, key, port), address, port))
    await asyncio.gather(*(gate.serve_forever() for gate in gates))


def admit(key: bytes, head: bytes) -> bytes | None:
    """The head to pass on. A connection carries one request, so that none goes unchecked."""
    given = re.search(rb"\r\nauthorization:[ \t]*bearer +(\S+)[ \t]*\r\n", head, re.IGNORECASE)
    if not (given and hmac.compare_digest(given[1], key)):
        return None
    if re.search(rb"\r\nupgrade:[ \t]*websocket", head, re.IGNORECASE):
        return head
    kept = re.sub(rb"\r\nconnection:[^\r]*", b"", head, flags=re.IGNORECASE)
    return kept.removesuffix(b"\r\n") + b"Connection: close\r\n\r\n"


async def _serve(key: bytes, port: int, client: StreamReader, reply: StreamWriter) -> None:
    with closing(reply), suppress(OSError, EOFError, asyncio.LimitOverrunError):
        head = admit(key, await asyncio.wait_for(client.readuntil(b"\r\n\r\n"), PATIENCE))
        if head is None or (server := await _connect(port)) is None:
            reply.write(AWAY if head else REFUSAL)
            reply.write_eof()
            # To close with a body unread would reset the connection, and lose the answer.
            await asyncio.wait_for(_pour(client, None), PATIENCE)
            return
        answer, request = server
        with closing(request):
            request.write(head)
            sending = asyncio.create_task(_pour(client, request))
            await _pour(answer, reply)
            sending.cancel()


async def _connect(port: int) -> tuple[StreamReader, StreamWriter] | None:
    for loopback in ("127.0.0.1", "::1"):
        with suppress(OSError):
            return await asyncio.open_connection(loopback, port)
    return None


async def _pour(source: StreamReader, sink: StreamWriter | None) -> None:
    """The end is passed on too, from which a server learns that its client has given up."""
    with suppress(OSError):
        while block := await source.read(1 << 16):
            if sink:
                sink.write(block)
                await sink.drain()
    with suppress(OSError):
        if sink:
            sink.write_eof()


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(keep(sys.stdin.buffer.readline().strip(), int(sys.argv[1]), sys.argv[2:]))
