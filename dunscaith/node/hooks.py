"""The shim's side of the hooks: it puts them on PYTHONPATH, and reads what they count.

Each process that trains hands over a file with its figures, as `hooks.channel` describes. Of a
node's shims, the first to start listens for them all.
"""

from __future__ import annotations

import json
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Lock, Thread

from dunscaith.node import processes
from dunscaith.node.rank import STOP, Rank
from dunscaith.node.warm_start import is_same_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# The settings of the hooks, and the path of their archive for those who restore PYTHONPATH.
SETTINGS, ARCHIVE = "DISPATCH_HOOKS", "DISPATCH_HOOKS_PATH"
# Runs after the setup, which may have replaced PYTHONPATH. enter.sh does the same in an image.
PATH_LINE = f'export PYTHONPATH="${ARCHIVE}${{PYTHONPATH:+:$PYTHONPATH}}"'
# What a step needs even if it is given none of its script's variables.
NEEDED = (SETTINGS, ARCHIVE, *(f"DISPATCH_{x}" for x in ("JOB_ID", "STOP_FILE", "STOP_SIGNAL")))
# The most trainings and notes that a heartbeat carries, and the most ranks' pulses.
MOST_SENT, MOST_PULSES = 6, 128
# Seconds between the searches for a trainer that the hooks have not reached.
SEARCH_INTERVALS = (5, 10, 20, 40, 80, 160, 320)
# A command line with one of Python's flags that keep it from reading PYTHONPATH or sitecustomize.
ISOLATED = re.compile(r"[^\0]*python[^\0]*(\0-\w+)*?\0-[a-zA-Z]*[EIS]")
TIMES = ("firstAt", "lastAt", "activeAt")


def hook_variables(config: Config) -> dict[str, str]:
    """Return the variables that turn the hooks on, apart from PYTHONPATH."""
    if not (hooks := config.get("hooks")):
        return {}
    name = config["variables"]["job_id"]
    job = config["given"].get(name) or os.environ.get(name, "")
    settings = {**hooks["settings"], "job_variable": name, "job": job}
    savers = {"DISPATCH_SAVERS": "\n".join(["", *hooks["savers"], ""])} if hooks["savers"] else {}
    return {SETTINGS: json.dumps(settings), ARCHIVE: hooks["archive"], **savers}


def on_python_path(environment: dict[str, str]) -> dict[str, str]:
    """Return the variables with the hooks first on PYTHONPATH, if the job has them."""
    archive, path = environment.get(ARCHIVE), environment.get("PYTHONPATH", "")
    if not archive or path.partition(":")[0] == archive:
        return environment
    return environment | {"PYTHONPATH": f"{archive}:{path}" if path else archive}


def _why_unreached(pid: int) -> str:
    """Say what keeps the hooks out of a process that has their variables, if anything does."""
    if not (archive := processes.variable(pid, ARCHIVE)):
        return ""
    if archive not in (processes.variable(pid, "PYTHONPATH") or "").split(":"):
        return "its PYTHONPATH was replaced; put $PYTHONPATH first in the new value"
    return "its Python has -E, -I or -S" if ISOLATED.match(processes.read(pid, "cmdline")) else ""


class Listener:
    """Holds the file of each process on this node that has connected."""

    def __init__(self, config: Config) -> None:
        self._address = config["hooks"]["settings"]["socket"] if "hooks" in config else ""
        self._ranks: list[Rank] = []
        self._lock = Lock()
        self._trainings: dict[str, Json] = {}
        self._notes: dict[str, None] = {}
        # The last step that was rescued, by the training's name and first step.
        self._saved: dict[tuple[str, int], int] = {}
        # Called when a rank has answered a request for a rescue, or has ended.
        self.on_answer: Callable[[], None] = lambda: None

    def start(self, find_processes: Callable[[], list[int]] = list) -> None:
        if self._address:
            Thread(target=self._search, args=[find_processes], daemon=True).start()
            listener = socket.socket(socket.AF_UNIX)
            with suppress(OSError):  # another of the node's shims has the address
                listener.bind(f"\0{self._address}")
                listener.listen(socket.SOMAXCONN)
                Thread(target=self._accept, args=[listener], daemon=True).start()

    def read(self, clock_offset: float) -> Json | None:
        """Return the notes, and the lowest rank's latest trainings, by the supervisor's clock."""
        with self._lock:
            for rank in self._ranks:
                self._read(rank)
            lowest = min((each["rank"] for each in self._trainings.values()), default=0)
            kept = [each for each in self._trainings.values() if each["rank"] == lowest]
            kept = sorted(kept, key=lambda each: each["activeAt"])[-MOST_SENT:]
            self._trainings = {each["id"]: each for each in kept}
            notes = list(self._notes)[:MOST_SENT]
            # Another rank may have rescued the step after the lowest one died.
            for each in kept[-1:]:
                if (saved := self._saved.get((each["name"], each["first"]), 0)) > each.get(
                    "saved", 0
                ):
                    each.update(saved=saved, last=max(each["last"], saved))
        shifted = [each | {k: each[k] + clock_offset for k in TIMES if k in each} for each in kept]
        return {"trainings": shifted, "notes": notes} if kept or notes else None

    def pulses(self, longest_gap: float) -> list[Json]:
        """Describe each living rank, as `read` last found it."""
        with self._lock, suppress(LookupError, TypeError, AttributeError):
            return [each.pulse(longest_gap) for each in self._ranks if each.is_alive][:MOST_PULSES]
        return []

    def announce_stop(self) -> None:
        """Tell each process that the next signal is a stop, in case no stop file can be made."""
        with self._lock:
            for rank in self._ranks:
                rank.send(STOP)

    def ask_for_rescue(self) -> None:
        with self._lock:
            for rank in self._ranks:
                self._read(rank)
                rank.ask_for_rescue()

    @property
    def is_rescuing(self) -> bool:
        return any(each.is_rescuing for each in self._ranks)

    @property
    def has_saved(self) -> bool:
        """Whether ranks still train here, and the last rescue has left none with a step to lose."""
        answers = [each.has_saved for each in self._ranks if each.is_training]
        return bool(answers) and all(answers)

    def _search(self, find_processes: Callable[[], list[int]]) -> None:
        """Say so if a process has loaded torch without the hooks, and nothing else trains."""
        for seconds in SEARCH_INTERVALS:
            time.sleep(seconds)
            for pid in () if self._trainings else find_processes():
                if (reason := _why_unreached(pid)) and "libtorch" in processes.read(pid, "maps"):
                    with self._lock:
                        self._notes[f"they have not reached the trainer, since {reason}"] = None
                    return

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                Thread(target=self._hold, args=listener.accept()[:1], daemon=True).start()

    def _hold(self, connection: socket.socket) -> None:
        """Keep a process's file until the process has ended, and then read it for the last time."""
        with connection, suppress(OSError, ValueError):
            if is_same_user(connection):
                [file] = socket.recv_fds(connection, 1, 1)[1]
                rank = Rank(connection, file)
                with self._lock:
                    self._ranks = [*self._ranks, rank]
                with suppress(OSError):
                    while message := connection.recv(64):
                        rank.take_answers(message)
                        self.on_answer()
                with self._lock:
                    self._read(rank)
                    self._ranks = [each for each in self._ranks if each is not rank]
                os.close(file)
                self.on_answer()

    def _read(self, rank: Rank) -> None:
        """Take in a process's figures, unless they are being written."""
        with suppress(OSError, EOFError, ValueError, TypeError, LookupError):
            trainings, notes = rank.read(0)
            self._trainings |= {each["id"]: each for each in trainings}
            self._notes |= dict.fromkeys(notes)
            rank.training = latest = dict(trainings[-1])
            if "rescued" in latest:
                self._saved[latest["name"], latest["first"]] = latest["rescued"]
