"""A thread beside the training, which answers the shim and shows it where the training stands.

It goes on while the training waits in a collective. The shim judges what it shows, since a hang
that holds the GIL silences this thread too.
"""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dunscaith.hooks import channel, ranks

# Seconds between two looks at the training's stack.
INTERVAL = 1
# Seconds for a program to rename its save, and beyond twice the longest save for one to end.
RENAME_TIME, SAVE_MARGIN = 1, 10
# The functions within which a rank takes a step, and those that may wait for a disk or a network.
IN_STEP = frozenset(
    (
        *("_call_impl", "backward", "training_step", "optimizer_step"),
        *("on_step_begin", "on_pre_optimizer_step", "on_train_batch_start"),
    )
)
OUTSIDE = frozenset(
    (
        *("_next_data", "_get_iterator", "on_save", "on_evaluate", "on_log", "on_epoch_end"),
        *("on_train_epoch_end", "on_validation_end"),
    )
)
# The same holds for these on rank 0, to which they give work of its own.
OUTSIDE_ON_FIRST = frozenset(("on_step_end", "on_train_batch_end"))
MOST_PLACES = 1000

# The seconds from the start of each of the last steps to the end of its forward pass.
forward_times: deque[float] = deque(maxlen=20)
has_announced_stop = False
_rescue: Callable[[], bool] | None = None
# The process in which the thread runs, and the thread that trains.
_process = _trainer = 0


def start() -> None:
    """Watch the calling thread."""
    global _process, _trainer
    _trainer = threading.get_ident()
    if _process != os.getpid() and channel.is_connected():
        _process = os.getpid()
        looking = threading.Lock()
        threading.Thread(target=_run, args=[looking], name="dunscaith-watch", daemon=True).start()
        atexit.register(_stand_down, looking, _process)


def set_rescue(rescue: Callable[[], bool] | None) -> None:
    global _rescue
    _rescue = rescue


def save_what_can_be() -> bool:
    """Rescue the last step, or let a save finish. Return whether no step would now be lost."""
    if rescue := _rescue:
        return rescue()
    figures = channel.trainings[-1] if channel.trainings else {}
    if figures.get("phase") == "save":
        longest = figures["longest"].get("save")
        limit = time.monotonic() + (2 * longest + SAVE_MARGIN if longest else float("inf"))
        while figures["phase"] == "save" and time.monotonic() < limit:
            time.sleep(0.05)
        time.sleep(RENAME_TIME)
    elif time.time() - figures.get("savedAt", 0) < RENAME_TIME and not figures.get("isSure"):
        time.sleep(max(figures["savedAt"] + RENAME_TIME - time.time(), 0))
    return False


def _stand_down(looking: threading.Lock, process: int) -> None:
    """End the watch at exit. A slow exit is no hang, and a thread inside torch could abort it."""
    if process == os.getpid():
        for training in channel.trainings:
            training["hasLeft"] = True
        channel.show()
        looking.acquire(timeout=INTERVAL)


def _run(looking: threading.Lock) -> None:
    global has_announced_stop
    places = _Places()
    for beat in itertools.count():
        with looking, channel.standing_aside("hangs"):
            channel.show_pulse({"beat": beat, **places.look(), **_figures()})
        if (message := channel.receive(INTERVAL)) is None:
            return
        has_announced_stop |= channel.STOP in message
        for _ in range(message.count(channel.RESCUE)):
            channel.send(channel.BUSY)
            threading.Thread(target=_answer, name="dunscaith-answer", daemon=True).start()


def _answer() -> None:
    is_saved = False
    with channel.standing_aside("rescues"):
        is_saved = save_what_can_be()
    channel.send(channel.SAVED if is_saved else channel.UNSAVED)


def _figures() -> dict[str, Any]:
    times = sorted(forward_times.copy())
    is_steady = len(times) == forward_times.maxlen
    return {
        "collectives": ranks.collectives(),
        "canRescue": _rescue is not None,
        "isRescuing": any(each.name == "dunscaith-rescue" for each in threading.enumerate()),
        "forward": [times[len(times) // 4], times[len(times) // 2]] if is_steady else None,
    }


class _Places:
    """Remembers where the training's thread was in the steps that it has completed."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._in_this_step: set[int] = set()
        self._step: object = None

    def look(self) -> dict[str, Any]:
        """Describe the thread's stack. `where` is a value of `policy.hangs.Where`."""
        top = sys._current_frames().get(_trainer)
        stack = [(each.f_code, line) for each, line in traceback.walk_stack(top)] if top else []
        # The innermost line is left out, since a loop that spins changes it.
        place = hash((*(code for code, _ in stack[:1]), *stack[1:]))
        if (step := channel.trainings[-1]["last"]) != self._step:
            self._seen |= self._in_this_step if len(self._seen) < MOST_PLACES else set()
            self._step, self._in_this_step = step, set()
        if len(self._in_this_step) < MOST_PLACES:
            self._in_this_step.add(place)
        names, is_seen = {code.co_name for code, _ in stack}, place in self._seen
        where = "step" if is_seen or names & IN_STEP else "unseen"
        first = OUTSIDE_ON_FIRST if is_seen and not channel.trainings[-1]["rank"] else ()
        is_in_torch = any("/torch/" in code.co_filename for code, _ in stack[:1])
        return {
            "place": place,
            "where": "outside" if names & OUTSIDE.union(first) else where,
            # A thread that waits for a GPU keeps its core busy.
            "spins": (is_seen or is_in_torch) and _uses_gpu(),
        }


def _uses_gpu() -> bool:
    with suppress(LookupError, AttributeError):
        return bool(sys.modules["torch"].cuda.is_initialized())
    return False
