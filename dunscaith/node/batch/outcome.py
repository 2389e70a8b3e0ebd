"""Decides whether a script has failed, and which rank of its steps is to blame.

The script's shell and its sruns report on a pipe, one line for each event:

    runs COMMAND             the shell is about to run a program
    calls COMMAND            it is about to run a function or a subshell
    step TOKEN FINGERPRINT   an srun starts; equal fingerprints mean the same work
    background               the last program has gone to the background
    waits                    the shell waits for the background, and will see any failure there
    writes                   a builtin or a small tool is about to write a file
    failed COMMAND           the last program has failed
    unhandled CODE COMMAND   the script has gone on without testing that failure
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# What the name of a rank's failure starts with, among an attempt's reports. The token follows.
FAILURE_PREFIX = "step-"
# The exit codes of SIGINT, SIGKILL and SIGTERM, with which a script may have ended a step itself.
KILLED = (130, 137, 143)


class Line:
    """One command that the script has run, and the fingerprints of the steps that it started."""

    def __init__(self, text: str, changes: int) -> None:
        self.text, self.changes = text, changes
        self.fingerprints: list[str] = []


class Unhandled:
    """A failure that the script passed over. It is forgiven if `line` is run again."""

    def __init__(self, code: int, text: str, line: Line | None, steps: list[str]) -> None:
        self.code, self.text, self.line, self.steps = code, text, line, steps

    def is_repeated_by(self, line: Line) -> bool:
        own = self.line
        return own is not None and own is not line and vars(own) == vars(line)


class Outcome:
    def __init__(self) -> None:
        self._line = Line("", 0)
        # How often the script has done what may change a step's files, such as its config.
        self._changes, self._is_program = 0, False
        # Whether the last program is in the background, and the steps that came before the run of
        # such programs which it ends.
        self._is_unwatched, self._earlier = False, set[str]()
        # The last program with its pipeline, if it has failed.
        self.failed = ""
        # When each step started, by its token.
        self._started: dict[str, float] = {}
        # False from the failure of a program that started no step, until the next step.
        self._may_be_a_steps = True
        self.unhandled: list[Unhandled] = []

    def read(self, message: str) -> None:
        event, _, rest = message.partition(" ")
        first, _, more = rest.partition(" ")
        line = self._line
        if event in ("runs", "calls"):
            self._changes += self._is_program and not line.fingerprints
            self._line, self._is_program = Line(rest, self._changes), event == "runs"
            self._earlier = self._earlier if self._is_unwatched else set(self._started)
            self._is_unwatched, self.failed = False, ""
        elif event in ("background", "waits"):
            self._is_unwatched = event == "background"
        elif event == "writes":
            self._changes += 1
        elif event == "step":
            self._started[first], self._may_be_a_steps = time.time(), True
            line.fingerprints.append(more)
            self.unhandled = [each for each in self.unhandled if not each.is_repeated_by(line)]
        elif event == "failed":
            self._may_be_a_steps, self.failed = bool(line.fingerprints), rest
        elif event == "unhandled" and first.isdecimal():
            is_lines = bool(line.fingerprints) and line.text in more
            self.unhandled.append(
                Unhandled(int(first) or 1, more, line if is_lines else None, self._suspects())
            )

    def count_unwatched(self, directory: str) -> None:
        """Count the failure of a step in the background, if the script's last work was there.

        That is a trainer which the script has polled for. A monitor has work after it.
        """
        if not self._is_unwatched:
            return
        names = failure_files(directory)
        for token in (each for each in self._started if each not in self._earlier):
            for found in _read(directory, names.get(token, [])):
                if (code := found["failure"]["exitCode"]) not in KILLED or found["outOfMemory"]:
                    self.unhandled.append(Unhandled(code, "srun ... &", None, [token]))

    def first_failure(self, directory: str, has_exited_zero: bool) -> Json | None:
        """Return the failure of the rank that is to blame, as `step_task` wrote it, if any is."""
        names = failure_files(directory)
        suspects = [each.steps for each in self.unhandled]
        for steps in suspects if has_exited_zero else [*suspects, self._suspects()]:
            failures = [each for token in steps for each in _read(directory, names.get(token, []))]
            if not failures:
                continue
            # Of steps that ran side by side, the first to fail may have taken the others with it.
            latest = failures[-1]["step"]
            rivals = (
                each
                for each in failures
                if each["step"] == latest or each["time"] > self._started[latest]
            )
            return min(rivals, key=lambda each: (each["failure"]["followsPeer"], each["time"]))
        return None

    def _suspects(self) -> list[str]:
        return list(self._started) if self._may_be_a_steps else []


def failure_files(directory: str) -> dict[str, list[str]]:
    """Return the names of the ranks' failures in a directory, by the token of their step."""
    names: dict[str, list[str]] = {}
    with suppress(OSError):
        for name in os.listdir(directory):
            if name.startswith(FAILURE_PREFIX):
                names.setdefault(name[len(FAILURE_PREFIX) :].partition(".")[0], []).append(name)
    return names


def _read(directory: str, names: list[str]) -> list[Json]:
    found = []
    for name in names:
        with suppress(OSError, ValueError), open(os.path.join(directory, name)) as file:
            found.append(json.load(file))
    return found
