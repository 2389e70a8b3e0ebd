"""The shim's view of one process that trains: what it shows, whether it moves, and its rescues.

`hooks.channel` describes the process's file and the messages on its connection.
"""

from __future__ import annotations

import json
import marshal
import os
import re
import socket
import time
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.warm_start import peer_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dunscaith.node.protocol import Json

# In bytes: where the pulse begins, and the most that is read of either part.
PULSE_OFFSET = 1 << 15
STOP, RESCUE, BUSY, SAVED, UNSAVED = b"s", b"r", b"b", b"y", b"n"
# All in seconds. After this long without a pulse or an answer, a process's Python is stuck.
SILENCE = 3
# Only a rank whose stack has not changed for so long is worth a search of /proc.
STILL_ENOUGH = 3
# What counts as work: this share of a core, or so many bytes read or written in a second.
BUSY_SHARE, BUSY_BYTES = 0.05, 50_000


class Rank:
    def __init__(self, connection: socket.socket, file: int) -> None:
        self._connection, self.file = connection, file
        self._pid, _ = peer_of(connection)
        # Its latest training and pulse, and when its pulse last changed.
        self.training: Json = {}
        self._pulse: Json = {}
        # When it was last looked at, when it last did anything, and when it last used its core.
        self._pulse_at = self._looked_at = self._moved_at = self._burned_at = time.monotonic()
        self._stack_at, self._counters = self._moved_at, (0.0, 0.0, 0.0)
        # The rescues that it has been asked for, has begun and has ended, and the last one's time.
        self._asked = self._begun = self._ended = 0
        self._asked_at, self.has_saved = 0.0, False

    def read(self, offset: int) -> Any:
        """Return one part of the file, or raise ValueError if that is being written."""
        data = os.pread(self.file, PULSE_OFFSET, offset)
        if data != os.pread(self.file, PULSE_OFFSET, offset):
            raise ValueError(offset)
        # What JSON cannot hold must not get as far as the heartbeat.
        return json.loads(json.dumps(marshal.loads(data)))

    def send(self, message: bytes) -> None:
        with suppress(OSError):
            self._connection.send(message, socket.MSG_DONTWAIT)

    def ask_for_rescue(self) -> None:
        if self.is_training:
            self._asked, self._asked_at, self.has_saved = self._asked + 1, time.monotonic(), False
            self.send(RESCUE)

    def take_answers(self, message: bytes) -> None:
        self._begun += message.count(BUSY)
        self._ended += message.count(SAVED) + message.count(UNSAVED)
        self.has_saved |= SAVED in message

    @property
    def is_alive(self) -> bool:
        """Whether it has trained and still runs. Its forks may keep its connection open."""
        return bool(self.training and processes.stat(self._pid))

    @property
    def is_training(self) -> bool:
        return self.is_alive and not self.training.get("hasLeft")

    @property
    def is_rescuing(self) -> bool:
        """Whether an answer is worth waiting for. A save of its own may hold the GIL for long."""
        is_due = time.monotonic() - self._asked_at < SILENCE or self.training.get("phase") == "save"
        is_awaited = self._ended < self._asked and (self._ended < self._begun or is_due)
        return is_awaited and self.is_alive

    def pulse(self, longest_gap: float) -> Json:
        """Return the JSON of a `policy.hangs.Pulse`. A longer gap is a pause of the whole job."""
        now, before, training = time.monotonic(), self._pulse, self.training
        with suppress(OSError, EOFError, ValueError, TypeError):
            self._pulse = dict(self.read(PULSE_OFFSET))
        pulse, quiet = self._pulse, max(time.time() - training["since"], 0)
        if pulse.get("beat") != before.get("beat"):
            self._pulse_at = now
        is_silent = now - self._pulse_at > SILENCE
        if pulse.get("place") != before.get("place"):
            self._stack_at = self._moved_at = now
        if pulse.get("isRescuing") or now - self._looked_at > longest_gap:
            self._moved_at = now
        if min(quiet, now - self._stack_at) > STILL_ENOUGH:
            self._look_for_work(now, spins=bool(pulse.get("spins")) and not is_silent)
        self._looked_at = now
        return {
            "rank": training["rank"],
            "phase": None if training.get("hasLeft") else training["phase"],
            "longest": training["longest"].get(training["phase"]),
            "isSure": training["isSure"],
            "quiet": round(quiet, 1),
            "still": round(min(now - self._moved_at, quiet), 1),
            "calm": round(min(now - self._burned_at, quiet), 1),
            "where": "step" if is_silent else pulse.get("where", "unseen"),
            "collectives": None if is_silent else pulse.get("collectives"),
            "canRescue": bool(pulse.get("canRescue")),
            "forward": pulse.get("forward"),
        }

    def _look_for_work(self, now: float, spins: bool) -> None:
        """Note whether the process or its children have computed, read or written."""
        family = processes.family([self._pid], processes.process_tree())
        own, states = processes.cpu_time(self._pid), [processes.stat(pid)[:1] for pid in family]
        texts = (processes.read(pid, "io") for pid in family)
        moved = sum(int(n) for text in texts for n in re.findall(r"[rw]char: (\d+)", text))
        counters = (own, sum(map(processes.cpu_time, family)) - own, float(moved))
        elapsed = max(now - self._looked_at, 0.1)
        rates = [
            abs(new - old) / elapsed for new, old in zip(counters, self._counters, strict=True)
        ]
        self._counters = counters
        if ["D"] in states or rates[1] > BUSY_SHARE or rates[2] > BUSY_BYTES:
            self._moved_at = now
        if rates[0] > BUSY_SHARE and not spins:
            self._burned_at = now
