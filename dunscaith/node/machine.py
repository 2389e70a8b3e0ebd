"""The shim's clock, threads, signals and UDP socket, which the simulation replaces."""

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

# An *ending signal* tells a process of ours that its job or its step is being ended.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Machine:
    """The operating system's services, with a self-pipe that wakes the main thread.

    A signal writes to that pipe, and so does another thread that has news.
    """

    def __init__(self, hears_signals: bool = True) -> None:
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        if hears_signals:
            signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)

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
        """Return a non-blocking UDP socket, and the resolved address to send to."""
        family, _, _, _, address = socket.getaddrinfo(host, port)[0]
        opened = socket.socket(family, socket.SOCK_DGRAM)
        opened.setblocking(False)
        return opened, address

    def wake_up(self) -> None:
        """Make the main thread return from `wait`."""
        with suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def wait(self, listener: socket.socket, seconds: float) -> bool:
        """Wait for a datagram, a signal or `wake_up`. Return True for either of the last two."""
        poll = select.poll()  # unlike select, it takes the high descriptors of a large pack
        for descriptor in (listener.fileno(), self._wake_read):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(max(seconds, 0) * 1000))
        return self._wake_read in ready and bool(os.read(self._wake_read, 4096))
