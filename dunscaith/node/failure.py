"""Works out why a command failed, from the end of its log and from the kernel's OOM counters."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from contextlib import suppress

from dunscaith.node import processes
from dunscaith.node.errors import BUSY, LONG_TAIL, Errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# The exit codes of a process that someone else has ended.
KILLED = (128 + signal.SIGINT, 128 + signal.SIGKILL, 128 + signal.SIGTERM)
ROOT_CAUSE = re.compile(r"(?>Root Cause.*?rank *: (\d{1,9})).*?exitcode *: (-?\d{1,9})", re.DOTALL)
# What the srun of another step prints, by which time that step's cgroup is gone.
STEP_OUT_OF_MEMORY = re.compile(r"^\w+: error: \S+: tasks? [\d,-]+: Out Of Memory$", re.MULTILINE)


class NotStartedError(Exception):
    """The command could not be started. `outcome` goes into the task's report."""

    def __init__(self, message: str, outcome: str = "not-started") -> None:
        super().__init__(message)
        self.outcome = outcome


def read_failure(node: str, pod: str, rank: int, code: int, at: str, log: str, text: str) -> Json:
    """Describe a failure as the JSON of a `policy.evidence.Failure`. `text` is the log's end."""
    blamed = root_cause(code, text)
    errors, (rank, code) = Errors(text, bool(blamed)), blamed or (rank, code)
    raised = code in (1, 128 + signal.SIGABRT)
    symptom = None if code in KILLED else errors.symptom()
    if symptom and symptom["error"] == BUSY and _has_exclusive_gpus():
        symptom = None
    is_nodes = symptom is not None and symptom["kind"] != "link"
    # NCCL says that it could not allocate, whatever CUDA's reason was.
    out_of_memory = raised and not is_nodes and errors.are_gpu_out_of_memory()
    return {
        "node": node,
        "rank": rank,
        "exitCode": code,
        "at": at,
        "log": log,
        "pod": pod,
        "followsPeer": raised and not (is_nodes or out_of_memory) and errors.follow_a_peer(),
        "gpuOutOfMemory": out_of_memory,
        **({"symptom": symptom} if symptom else {}),
    }


def _has_exclusive_gpus() -> bool:
    """Tell whether a GPU takes only one process, so that a second finds a healthy one busy."""
    argv = ("nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader")
    with suppress(OSError, subprocess.TimeoutExpired):
        return b"Exclusive" in subprocess.run(argv, capture_output=True, timeout=5).stdout
    return False


def root_cause(code: int, text: str) -> tuple[int, int] | None:
    """Return the rank and the exit code of the worker that torchrun blames in its summary."""
    blamed = ROOT_CAUSE.search(text) if code == 1 else None
    return (int(blamed[1]), shell_code(int(blamed[2]))) if blamed else None


def shell_code(status: int) -> int:
    """Convert a subprocess's return code to a shell's, in which signal N is 128 + N."""
    return 128 - status if status < 0 else status


def tail(path: str, size: int = LONG_TAIL) -> str:
    try:
        with open(path, "rb", opener=without_blocking) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def without_blocking(path: str, flags: int) -> int:
    """Open a file with O_NONBLOCK, since a FIFO in its place would otherwise hang the shim."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def last_line(text: str) -> str:
    """Return a text's last line with a colon before it, to append to a message."""
    lines = text.strip().splitlines()
    return f": {lines[-1]}" if lines else ""


class MemoryKills:
    """Detects OOM kills in a step other than the task's own.

    A warm start runs in its standby's step, and a Pyxis container in a step of its own. The
    scheduler attributes a kill there to that step, and not to the attempt.
    """

    def __init__(self) -> None:
        # The count of kills in each cgroup when the watch began, by the path of its counter.
        self._before: dict[str, int] = {}
        self._has_killed = False

    def watch(self, pid: int) -> None:
        """Start to watch the cgroup of a process, unless it is the shim's own."""
        if (path := _oom_counter_path(pid)) != _oom_counter_path(os.getpid()):
            self._before = {path: _oom_count(path)} | self._before

    def watch_own(self) -> None:
        path = _oom_counter_path(os.getpid())
        self._before[path] = _oom_count(path)

    def poll(self) -> bool:
        """Return whether there has been a kill. Call this before the cgroup is removed."""
        self._has_killed |= any(_oom_count(path) > count for path, count in self._before.items())
        return self._has_killed

    def is_reported_in(self, log: str) -> bool:
        """Return whether a log's text has srun's message about an OOM kill.

        Return False if `watch` has found no cgroup other than the shim's own.
        """
        return bool(self._before and STEP_OUT_OF_MEMORY.search(log))


def _oom_counter_path(pid: int) -> str:
    """Return the file that counts the OOM kills in a process's cgroup, of version 1 or 2."""
    directory = processes.memory_cgroup(pid)
    is_first = directory.startswith("/sys/fs/cgroup/memory/")
    return f"{directory}/memory.{'oom_control' if is_first else 'events'}"


def _oom_count(path: str) -> int:
    with suppress(OSError), open(path) as file:
        return sum(map(int, re.findall(r"^oom_kill (\d+)", file.read(), re.MULTILINE)))
    return 0
