"""The clock, the threads and the network, which the simulation replaces with its own."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Machine:
    """Its bell wakes the main thread, for a signal or for another thread's news."""

    def __init__(self) -> None:
        self._bell, self._rope = os.pipe()
        os.set_blocking(self._rope, False)
        signal.set_wakeup_fd(self._rope, warn_on_full_buffer=False)

    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def event(self) -> Event:
        return Event()

    def background(self, work: Callable[[], object]) -> Thread:
        thread = Thread(target=work, daemon=True)
        thread.start()
        return thread

    def on_signal(self, number: int, handler: Callable[[int], None]) -> None:
        signal.signal(number, lambda number, frame: handler(number))

    def socket_to(self, host: str, port: int) -> tuple[socket.socket, Any]:
        """A UDP socket that never blocks, and the address to send to."""
        family, _, _, _, address = socket.getaddrinfo(host, port)[0]
        opened = socket.socket(family, socket.SOCK_DGRAM)
        opened.setblocking(False)
        return opened, address

    def wake_up(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._rope, b"\0")

    def wait(self, listener: socket.socket, seconds: float) -> bool:
        """Until a datagram has come or the bell has rung. Says whether the bell has."""
        ready, _, _ = select.select([listener.fileno(), self._bell], [], [], max(seconds, 0))
        return self._bell in ready and bool(os.read(self._bell, 4096))
