"""Runs one local job as a scheduler would: starts it when it is due, and ends all its processes.

Each job has its own keeper process. The keeper's stdout is the job's lock file, which is thus
locked for as long as the keeper or the job's script lives. A request to cancel or requeue is a file
in the job's directory, which the keeper removes when it has acted on it.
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
POLL_INTERVAL = 0.1
# This file lists job ids. The job starts when any of them has ended.
AFTER_ANY = "after-any"
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Submission:
    """What a job was submitted with. `seconds` is its time limit, or 0 for none."""

    token: str
    script: str
    log: str
    nodes: list[str]
    seconds: float
    begin: float
    after: str | None


@dataclass
class RunState:
    """One run of the job. `busy` is true while its processes may be alive."""

    state: str
    end: float | None = None
    busy: bool = False


def write(job: Path, submission: Submission, runs: list[RunState]) -> None:
    (job / "draft").write_text(json.dumps([asdict(submission), *map(asdict, runs)]))
    (job / "draft").replace(job / "state.json")


def read(job: Path) -> tuple[Submission, list[RunState]]:
    submission, *runs = json.loads((job / "state.json").read_text())
    return Submission(**submission), [RunState(**run) for run in runs]


def is_locked(job: Path) -> bool:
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
        self.submission, self.runs = read(job)

    def keep(self) -> None:
        while self.runs[-1].state == "pending":
            if not self._take_request("cancelled") and self._is_due():
                self._run_script(self.runs[-1])
            time.sleep(POLL_INTERVAL)

    def _is_due(self) -> bool:
        awaited = [self.submission.after] if self.submission.after else []
        with suppress(FileNotFoundError):
            awaited += (self.job / AFTER_ANY).read_text().split()
        waits = bool(awaited) and all(is_locked(self.job.with_name(each)) for each in awaited)
        return not (waits or (self.job / "held").exists() or time.time() < self.submission.begin)

    def _run_script(self, run: RunState) -> None:
        place = {
            "JOB": self.job.name,
            "RESTARTS": len(self.runs) - 1,
            "NODE": self.submission.nodes[0],
        }
        env = os.environ | {f"DUNSCAITH_LOCAL_{name}": str(each) for name, each in place.items()}
        seconds = self.submission.seconds
        run.end, run.busy = time.time() + seconds if seconds else None, True
        self._set_state(run, "running")
        with open(self.submission.log, "ab") as log:
            script = subprocess.Popen(
                ["/bin/bash", self.submission.script],
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[os.dup(1)],
                start_new_session=True,
            )
        while script.poll() is None and not any(map(self._take_request, ("cancelled", "requeued"))):
            if run.end and time.time() >= run.end:
                self._set_state(run, "timed-out")
                break
            time.sleep(POLL_INTERVAL)
        if script.poll() is None:
            os.killpg(script.pid, signal.SIGTERM)
            self._wait_for_exit(script, run)
        _kill_descendants()
        run.end, run.busy = time.time(), False
        self._set_state(run, "exited" if run.state == "running" else run.state)

    def _wait_for_exit(self, script: "subprocess.Popen[bytes]", run: RunState) -> None:
        deadline = time.monotonic() + KILL_WAIT
        while script.poll() is None and time.monotonic() < deadline:
            if self.runs[-1] is run:
                self._take_request("requeued")
            time.sleep(POLL_INTERVAL)

    def _take_request(self, state: str) -> bool:
        """Move the job to `state` if a file of that name asks for it, and tell whether one did."""
        if not (self.job / state).exists():
            return False
        run = self.runs[-1]
        if state == "requeued":
            self.runs.append(RunState("pending"))
        self._set_state(run, state)
        (self.job / state).unlink()
        return True

    def _set_state(self, run: RunState, state: str) -> None:
        run.state = state
        # A full disk must not leave the job's processes with nobody to end them.
        with suppress(OSError):
            write(self.job, self.submission, self.runs)


def _kill_descendants() -> None:
    """Kill this process's children until none is left. It is a subreaper, so that ends them all."""
    while children := list(_children()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _children() -> Iterator[int]:
    """Yield this process's children, except the keepers of jobs that its job has submitted."""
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
