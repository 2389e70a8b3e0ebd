"""Does for one job what a scheduler would: starts it in its turn, and ends all its processes.

Its output is the job's lock file, which is thus locked for as long as it or its script lives. An
order is a file in the job's directory, which it removes when it has taken the order.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

KILL_WAIT = 30
GLANCE = 0.1
# The file with the ids of the jobs of which one must have ended.
AFTER_ANY = "after-any"
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Terms:
    token: str
    script: str
    log: str
    nodes: list[str]
    seconds: float
    begin: float
    after: str | None


@dataclass
class Turn:
    """One run of the job. It is busy while its processes may be alive."""

    state: str
    end: float | None = None
    busy: bool = False


def write(job: Path, terms: Terms, turns: list[Turn]) -> None:
    (job / "draft").write_text(json.dumps([asdict(terms), *map(asdict, turns)]))
    (job / "draft").replace(job / "state.json")


def read(job: Path) -> tuple[Terms, list[Turn]]:
    terms, *turns = json.loads((job / "state.json").read_text())
    return Terms(**terms), [Turn(**turn) for turn in turns]


def is_kept(job: Path) -> bool:
    try:
        with (job / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Keeper:
    def __init__(self, job: Path) -> None:
        self.job = job
        self.terms, self.turns = read(job)

    def keep(self) -> None:
        while self.turns[-1].state == "pending":
            if not self._obey("cancelled") and self._is_due():
                self._run(self.turns[-1])
            time.sleep(GLANCE)

    def _is_due(self) -> bool:
        awaited = [self.terms.after] if self.terms.after else []
        with suppress(FileNotFoundError):
            awaited += (self.job / AFTER_ANY).read_text().split()
        waits = bool(awaited) and all(is_kept(self.job.with_name(each)) for each in awaited)
        return not (waits or (self.job / "held").exists() or time.time() < self.terms.begin)

    def _run(self, turn: Turn) -> None:
        place = {"JOB": self.job.name, "RESTARTS": len(self.turns) - 1, "NODE": self.terms.nodes[0]}
        env = os.environ | {f"DUNSCAITH_LOCAL_{name}": str(each) for name, each in place.items()}
        turn.end, turn.busy = time.time() + self.terms.seconds if self.terms.seconds else None, True
        self._note(turn, "running")
        with open(self.terms.log, "ab") as log:
            script = subprocess.Popen(
                ["/bin/bash", self.terms.script],
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[os.dup(1)],
                start_new_session=True,
            )
        while script.poll() is None and not (self._obey("cancelled") or self._obey("requeued")):
            if turn.end and time.time() >= turn.end:
                self._note(turn, "timed-out")
                break
            time.sleep(GLANCE)
        if script.poll() is None:
            os.killpg(script.pid, signal.SIGTERM)
            self._await(script, turn)
        _kill_descendants()
        turn.end, turn.busy = time.time(), False
        self._note(turn, "exited" if turn.state == "running" else turn.state)

    def _await(self, script: "subprocess.Popen[bytes]", turn: Turn) -> None:
        limit = time.monotonic() + KILL_WAIT
        while script.poll() is None and time.monotonic() < limit:
            if self.turns[-1] is turn:
                self._obey("requeued")
            time.sleep(GLANCE)

    def _obey(self, word: str) -> bool:
        if not (self.job / word).exists():
            return False
        turn = self.turns[-1]
        if word == "requeued":
            self.turns.append(Turn("pending"))
        self._note(turn, word)
        (self.job / word).unlink()
        return True

    def _note(self, turn: Turn, state: str) -> None:
        turn.state = state
        # A full disk must not leave the job's processes with nobody to end them.
        with suppress(OSError):
            write(self.job, self.terms, self.turns)


def _kill_descendants() -> None:
    """Orphans come to this process, so its children are in the end all that there is."""
    while children := list(_children()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _children() -> Iterator[int]:
    """Less the keepers of the jobs that this job has submitted."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            if (
                parent == os.getpid()
                and os.fsencode(__file__) not in (process / "cmdline").read_bytes()
            ):
                yield int(process.name)


if __name__ == "__main__" and os.fork() == 0:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    Keeper(Path(sys.argv[1])).keep()
