"""Takes on a training that has no SaveOnStop, in a job that a rule runs again.

The script knows nothing of this, so it must see nothing that it would not see under sbatch. It
keeps its own signal handlers, and it dies as of SIGTERM, so that no `finally` or `&&` takes a stop
for the end of training.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from dunscaith.hooks import (
    asking,
    attempt,
    channel,
    files,
    launcher,
    ledger,
    loader_workers,
    ranks,
    settings,
    tally,
    trackers,
    watch,
)
from dunscaith.hooks.ledger import Entry, Ledger
from dunscaith.hooks.traits import Traits, digest

# Seconds for the shim's word or the stop file to follow a signal that is for the whole job.
STOP_FILE_TIMEOUT = 3
ANOTHER_TRAINING = (
    "this attempt would start over: an earlier one saved step {step} in {path}, but with {what}. "
    "Keep that the same in every attempt, or name the checkpoint in the script. To start afresh, "
    "move it away"
)

# The signal that has asked for a stop, and whether it is time to save for it.
_caught, _is_training = 0, False
# The last training of this process has taken all its steps, or has stopped early for good.
_has_finished = False


def adopt(subject: str, describe: Callable[[], Traits], resumes_itself: bool) -> Adoption | None:
    """Take on a training, or return None to leave it alone. Every rank must call this.

    `describe` runs on the first rank, and raises UnsupportedError to stand aside.
    """
    found = settings.read()
    if not (found and found.reruns):
        return None
    entry, refusal = None, ""
    if ranks.is_first():
        with channel.standing_aside(subject):
            traits, entries = describe(), Ledger(found)
            earlier, due = entries.find(traits), entries.next_unfinished()
            if due and not (earlier or resumes_itself) and due.attempt < found.attempt:
                refusal = _why_not_resumed(due, traits)
            entry = None if refusal else entries.take(earlier, traits)
    entry, refusal = ranks.gather((entry, refusal))[0]
    if refusal:
        refuse(refusal)
    return Adoption(found, entry) if entry else None


def refuse(reason: str) -> NoReturn:
    """End every rank, since the training cannot go on from its save. Every rank must call this."""
    if found := settings.read():
        ledger.refuse_to_start_over(found, reason, together=True)
    raise RuntimeError(reason)


def check_renaming(directory: str) -> None:
    """Raise UnsupportedError unless a directory can be renamed there, which a whole save needs."""
    if os.path.isdir(directory):
        probe = Path(directory, f"{files.STAGE}-{os.urandom(4).hex()}")
        try:
            probe.mkdir()
            probe = probe.rename(f"{probe}-2")
        except OSError as error:
            raise channel.UnsupportedError(f"{directory}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                probe.rmdir()


class Adoption(attempt.Stops):
    """One training that the hooks save and resume. All ranks have a copy of its entry."""

    def __init__(self, found: settings.Settings, entry: Entry) -> None:
        global _has_finished
        super().__init__()
        self.settings, self.entry, _has_finished = found, entry, False
        # Whether the ranks answer the stop signal, which is decided at the first vote.
        self._listens: bool | None = None
        self._polls = self._is_own_request = False
        # What the framework would have finished writing on its way out.
        self.before_leaving: list[Callable[[], object]] = []
        files.stage_name = f"{files.STAGE}-{digest(entry.token)[:8]}"
        if tally.current:
            tally.current.rename(entry.path.stem)
        loader_workers.protect()

    def keep(self, **values: Any) -> None:
        """Remember something for the next attempt."""
        self.entry.kept.update(values)
        if ranks.is_first():
            self.entry.write()

    def note_save(self, path: str, step: int, **more: Any) -> None:
        if ranks.is_first():
            self.entry.note_save(path, step, **more)

    def listen(self, surely: bool = True) -> None:
        """Do nothing, since only the first vote shows that the loop will ask."""

    def ask(self) -> None:
        self._is_own_request = True
        asking.ask()

    def vote(self, unless_asked: int) -> int:
        own = self.own_vote(unless_asked)
        return ranks.largest(own) if self._listens else own

    def own_vote(self, unless_asked: int) -> int:
        if self._listens is None:
            self._listens = self._begin_listening()
        if not self._listens:
            return attempt.GOING_ON
        is_asked = _caught or asking.is_asked(look=self._polls and ranks.is_first())
        return attempt.STOPPING if is_asked else unless_asked

    def carry(self, result: int) -> None:
        self._carried = result

    def leave(self, step: int) -> NoReturn:
        """Exit together with all other ranks. Exit 0 is how a command asks for more time itself."""
        if ranks.is_first():
            channel.say(f"stopped after step {step}")
            if asking.has_stop_file() and self.settings.programs:
                attempt.remove_done_file()
        code = 0 if ranks.largest(int(self._is_own_request)) else 128 + signal.SIGTERM
        try:
            for flush in (*self.before_leaving, trackers.flush):
                flush()
            ranks.wait_for_all()
        finally:
            attempt.die(code)

    def finish(self, is_complete: bool) -> None:
        """Only a complete training is done. The script's own clock or handler may have ended it."""
        global _has_finished
        _has_finished, self.entry.finished = is_complete, True
        self.keep()

    def close(self) -> None:
        """Give the signals back, unless the program is to go on to its final save."""
        global _is_training
        _is_training, files.stage_name = False, files.STAGE
        if not self.entry.finished:
            self.entry.holder = (self.entry.holder[0], -1)  # the script may try again
            self.keep()
        if self._listens is not False and _has_finished and self.settings.is_the_command():
            _take_signals()  # from Lightning, which has put the earlier handlers back
            atexit.unregister(_mark_done)
            atexit.register(_mark_done)
        elif not (_caught and _is_job_stopping()):
            _give_signals_back()
            if _caught and self.entry.finished:
                signal.raise_signal(_caught)

    def _begin_listening(self) -> bool:
        global _is_training
        own = [each for each in (*_signals(), signal.SIGUSR1, signal.SIGUSR2) if is_taken(each)]
        if ranks.largest(int(not _signals().isdisjoint(own))):
            channel.note(
                "the script has its own handler for the stop signal, which is left to save"
            )
            return False
        self._polls, _is_training = not own, True
        attempt.show_that_this_process_saves()
        _take_signals()
        return True


def _why_not_resumed(earlier: Entry, traits: Traits) -> str:
    """Explain why the save of an unfinished training does not fit, or return "" if it has none."""
    if not (earlier.traits.place and (saves := earlier.existing_saves())):  # a plain loop has none
        return ""
    path = max(saves, key=lambda each: saves[each]["step"])
    names = {"place": "another directory", "model": "another model"}
    names["settings"] = "other hyperparameters"
    differing = (text for name, text in names.items() if not earlier.traits.agree(traits, name))
    what = next(differing, "other data")
    return ANOTHER_TRAINING.format(step=saves[path]["step"], path=path, what=what)


def _signals() -> set[signal.Signals]:
    return {signal.SIGTERM, asking.stop_signal()}


def is_taken(number: int) -> bool:
    return signal.getsignal(number) not in (signal.SIG_DFL, _on_stop)


def _take_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _signals():
            if not is_taken(number):
                signal.signal(number, _on_stop)
        launcher.on_sigterm(_die_unless_stopped)


def _give_signals_back() -> None:
    attempt.hide_that_this_process_saves()
    if threading.current_thread() is threading.main_thread():
        for number in _signals():
            if signal.getsignal(number) is _on_stop:
                signal.signal(number, signal.SIG_DFL)


def _on_stop(number: int, _: object) -> None:
    global _caught
    _caught = number
    if not (_is_training or _is_job_stopping()):
        _give_signals_back()
        signal.raise_signal(number)


def _die_unless_stopped() -> None:
    """End a rank that is blocked, and so cannot act on a SIGTERM that is not for the whole job."""
    if not _is_job_stopping() and signal.getsignal(signal.SIGTERM) is _on_stop:
        watch.save_what_can_be()
        os._exit(128 + signal.SIGTERM)


def _is_job_stopping() -> bool:
    limit = time.monotonic() + STOP_FILE_TIMEOUT
    while not (watch.has_announced_stop or asking.has_stop_file()):
        if time.monotonic() > limit:
            return False
        time.sleep(0.1)
    return True


def _mark_done() -> None:
    """Let exit 0 be a success after a stop, if the command has trained to its end."""
    if signal.getsignal(signal.SIGTERM) is not _on_stop:
        return
    for number in _signals():  # Python drops its handlers before it unloads torch, which is slow
        signal.signal(number, signal.SIG_IGN)
    if _has_finished and not hasattr(sys, "last_value"):
        with suppress(OSError):
            attempt.mark_done()


def _forget_in_child() -> None:
    global _has_finished
    _has_finished = False
    _give_signals_back()


os.register_at_fork(after_in_child=_forget_in_child)
