"""Copies what a program prints to where it was meant to go, and to dunscaith as well."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, Thread

BLOCK = 1 << 16
# The most blocks that `drain` copies, since a process that was left behind may go on printing.
MOST_DRAINED = 32


class Tee:
    """Copies the descriptor `source` to `target` in a thread, and calls `keep` with each block.

    The copy of standard error is given that of standard output as `after`, so that `keep` gets an
    error after all that was printed before it.
    """

    def __init__(
        self, source: int, target: int, keep: Callable[[bytes], None], after: Tee | None = None
    ) -> None:
        self._source, self._target, self._keep, self._after = source, target, keep, after
        self._lock = Lock()
        os.set_blocking(source, False)
        Thread(target=self._run, daemon=True).start()

    def drain(self) -> None:
        """Return when all that has been printed so far is copied."""
        for _ in range(MOST_DRAINED):
            if not self._copy():
                return

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        while poller.poll() and self._copy() is not False:
            pass

    def _copy(self) -> bool | None:
        """Copy one block. Return False at the end of the input, and None if nothing is waiting."""
        with self._lock:
            try:
                block = os.read(self._source, BLOCK)
            except BlockingIOError:
                return None
            except OSError:  # how a terminal's input ends
                return False
            if self._after:
                self._after.drain()
            self._keep(block)
            write_all(self._target, block)
            return bool(block)


def write_all(descriptor: int, data: bytes) -> None:
    """Write data, or drop it on an error, so that a full disk does not block the program."""
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
