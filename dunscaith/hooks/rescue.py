"""Has one rank save the last whole step, when a peer has crashed, hangs or has lost its node.

Before each update the ranks exchange their random states. So whichever rank completes the update
has all that a checkpoint needs, until the next update begins. A rescue changes nothing in the
training and only holds up that next update, so a false alarm costs one save.
"""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dunscaith.hooks import (
    attempt,
    channel,
    files,
    randomness,
    ranks,
    settings,
    tally,
    watch,
    whole,
)
from dunscaith.hooks.election import Election
from dunscaith.hooks.settings import Settings

# All in seconds. For a whole rescue, which the supervisor may cut short.
TIMEOUT = 600
# For an update that is under way to end, and then for the training to mark the step by itself.
UPDATE_TIMEOUT, MARK_TIMEOUT = 10, 1
POLL_INTERVAL, WORKER_INTERVAL = 0.02, 0.5
# The bytes before a rank's random state.
VOTES = 3
# Rescues are given up if so many marks in a row each take this many seconds of the CPU, and this
# share of their step. A callback's or a data module's `state_dict` can be that slow.
SLOW_MARKS, SLOW_SECONDS, SLOW_SHARE = 20, 0.01, 0.05


class Mark(NamedTuple):
    """A whole step. `details` are the framework's, and `shared` has each rank's random state."""

    step: int
    snapshot: whole.Snapshot
    details: Any
    shared: Sequence[Any]

    def random_states(self) -> list[randomness.State]:
        return [randomness.unpack(ranks.as_bytes(each)[VOTES:]) for each in self.shared]


def model_to_rescue(
    wrapped: Any, module: Any, optimizers: Callable[[], Sequence[Any]]
) -> whole.Model | None:
    """Return the model, if its training is to have a rescuer. Every rank must call this."""
    found, model = settings.read(), None
    if not (found and found.reruns) or found.rescue is False:
        return None
    with channel.standing_aside("rescues"):
        if whole.is_replicated(wrapped, optimizers()) and (found.rescue or ranks.use_cpu()):
            model = whole.Model(module, optimizers)
    return None if ranks.largest(int(model is None)) else model


class Rescuer:
    """One rank's part in a training's rescues. A subclass knows the framework.

    Every rank must make one at the same moment.
    """

    def __init__(
        self, found: Settings, stops: attempt.Stops, model: whole.Model, directory: Path, step: int
    ) -> None:
        self._stops, self._model, self._directory = stops, model, directory
        self._election = Election(found, ranks.gather(os.urandom(6).hex())[0])
        self._stage, self._tally = files.rescue_stage(directory), tally.current
        # Random states hardly differ in length, unless a library is imported later.
        self._size = ranks.largest(len(self._random_state())) + 256
        self._slow_marks, self._marked_at, self._is_on = 0, time.monotonic(), True
        # The last step that a later attempt would resume, and the last that was marked.
        self.saved = self._marked = step
        self._mark: Mark | None = None
        # The random states for the step whose update is under way.
        self._shared: Sequence[Any] = ()
        # A rescue holds this while it reads the state.
        self._lock = threading.Lock()
        self._worker = threading.Thread()
        watch.set_rescue(self.run)

    # What a subclass supplies

    def step(self) -> int:
        raise NotImplementedError

    def is_updated(self) -> bool:
        """Tell whether the update that has begun is complete, with its schedulers."""
        raise NotImplementedError

    def details(self) -> Any:
        """Copy what the framework may change before the next update."""
        raise NotImplementedError

    def write(self, mark: Mark, stage: Path) -> Path:
        """Write a checkpoint into an empty directory, and return its path."""
        raise NotImplementedError

    def publish(self, mark: Mark, staged: Path) -> Path:
        """Put a checkpoint where the next attempt finds it, and return that path."""
        raise NotImplementedError

    def generators(self) -> Sequence[Any]:
        return ()

    # What the training's thread calls

    def begin_update(self, is_whole: bool = True) -> None:
        """Exchange the random states. The vote on stopping travels with them.

        Nothing is marked unless the step `is_whole` on every rank.
        """
        if not self._is_on:
            return
        vote = attempt.GOING_ON if ranks.is_alone() else self._stops.own_vote(attempt.GOING_ON)
        own = bytes([vote, self._slow_marks >= SLOW_MARKS, not is_whole]) + self._random_state()
        shared, (result, is_slow, is_partial) = ranks.share(own, self._size, VOTES)
        if not ranks.is_alone():
            self._stops.carry(result)
        if not is_partial:
            with self._lock:
                self._mark, self._shared = None, shared
        if is_slow:
            self._is_on, self._shared = False, ()
            self.forget_mark()
            channel.note("they stand aside for rescues: noting each step's state takes too long")
            watch.set_rescue(None)

    def forget_mark(self) -> None:
        with self._lock:
            self._mark = None

    def end_update(self) -> None:
        if not (len(self._shared) and self.is_updated()):
            return
        began = time.thread_time()
        with channel.standing_aside("rescues"):
            shared, self._shared = self._shared, ()
            self._mark = Mark(self.step(), whole.Snapshot(self._model), self.details(), shared)
            self._marked = self._mark.step
        step, self._marked_at = time.monotonic() - self._marked_at, time.monotonic()
        is_slow = time.thread_time() - began > max(SLOW_SECONDS, SLOW_SHARE * step)
        self._slow_marks = self._slow_marks + 1 if is_slow else 0

    def after_error(self, error: BaseException | None) -> None:
        """Save if an error has ended the training, and then stand down."""
        is_failure = isinstance(error, Exception) or bool(getattr(error, "code", None))
        if is_failure and type(error).__name__ != "TrialPruned":  # Optuna's way to end a trial
            self.end_update()
            self._shared = ()
            self.run()
        watch.set_rescue(None)

    # What any thread may call

    def run(self) -> bool:
        """Wait until some rank has saved the last whole step, and return whether one has.

        The work has a thread of its own, since this rank's GPU may be what hangs.
        """
        limit, worker = time.monotonic() + TIMEOUT, self._worker
        if not worker.is_alive():
            worker = threading.Thread(target=self._work, name="dunscaith-rescue", daemon=True)
            worker.start()
            self._worker = worker
        while worker.is_alive() and time.monotonic() < limit:
            is_saved = self._election.is_saved(self._marked)
            # Even then it gets a moment, since a thread inside torch can abort an exit.
            worker.join(WORKER_INTERVAL)
            if is_saved:
                break
        if self._election.is_saved(step := self._marked) and step > self.saved:
            self.saved = step
            if self._tally:
                self._tally.rescued(step)
        return self.saved >= step

    def _random_state(self) -> bytes:
        with channel.standing_aside("rescues"):
            return randomness.pack(self.generators())
        return b""

    def _work(self) -> None:
        self._await_mark()
        with self._lock:
            if not (mark := self._mark) or mark.step <= self.saved:
                if not mark and self._is_on and self._marked > self.saved:
                    rank = ranks.rank()
                    channel.note(f"rank {rank} rescued nothing, being in the middle of an update")
                return
            try:
                with mark.snapshot.reading(), ranks.alone():
                    self._save(mark)
            except Exception as error:
                reason = error if isinstance(error, NotWholeError) else f"of {error!r}"
                channel.note(f"step {mark.step} was not rescued, because {reason}")

    def _await_mark(self) -> None:
        """Wait for an update that is under way. Mark it here if a callback blocks after it."""
        limit = time.monotonic() + UPDATE_TIMEOUT
        while len(self._shared) and time.monotonic() < limit:
            if self.is_updated():
                limit = min(limit, time.monotonic() + MARK_TIMEOUT)
            time.sleep(POLL_INTERVAL)
        self.end_update()

    def _save(self, mark: Mark) -> None:
        # First, so that a rank whose GPU is broken is never the one that is elected.
        if not mark.snapshot.is_finite():
            raise NotWholeError("its weights or its optimizer's state are not finite")
        _require_unchanged(mark)
        with self._election.held(mark.step, self._stage) as is_elected:
            if is_elected:
                with self._staging() as stage:
                    staged = self.write(mark, stage)
                    _require_unchanged(mark)
                    files.sync(staged)
                    if self._election.is_superseded():
                        raise NotWholeError("a later attempt had begun")
                    path = self.publish(mark, staged)
                channel.say(f"rescued step {mark.step} into {path}")

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        (stage := self._stage / os.urandom(4).hex()).mkdir(parents=True)
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            with suppress(OSError):
                self._stage.rmdir()


class NotWholeError(Exception):
    """Why a step must not be saved."""


def _require_unchanged(mark: Mark) -> None:
    if not mark.snapshot.is_unchanged():
        raise NotWholeError("its weights have been changed since")
