"""The signals that reach a supervisor."""

import signal
import socket
import time
from contextlib import suppress

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Signals:
    """Notes when the scheduler ends the job, and wakes whoever waits on `bell`."""

    def __init__(self) -> None:
        self.terminated_at: float | None = None
        self.bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        signal.set_wakeup_fd(self._rope.fileno(), warn_on_full_buffer=False)
        for number in ENDING_SIGNALS:
            signal.signal(number, self._terminated)
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, frame: None)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            self._rope.send(b"\0")

    def _terminated(self, number: int, frame: object) -> None:
        self.terminated_at = self.terminated_at or time.monotonic()
