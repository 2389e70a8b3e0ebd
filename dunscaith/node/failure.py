"""Reads what a failed command's log says of its failure."""

from __future__ import annotations

import re
import signal

from dunscaith.node.protocol import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited"
    r"|Dist(Network|Store)Error|RendezvousConnectionError|Watchdog caught collective"
    r"|Timed out waiting \d+ms for"
)
# The last line of a Python traceback, or what the C++ runtime says of an uncaught exception.
EXCEPTION = re.compile(
    r"^(?:\[\w+\]: ?)*+ *+((?:[\w.]*(?:Error|Exception)(?=:|\s*$)|what\(\):).*)", re.MULTILINE
)
# What a launcher raises when its child has failed.
ECHO = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError|ProcessExitedException)")
GPU_OUT_OF_MEMORY = re.compile(
    r"^(torch|cupy)[\w.]*\.OutOfMemoryError|(\b|_)(CUDA|HIP|XPU|NPU|MPS|GPU).{0,200}out.of.memory"
    r"|(\b|_)(cu|hip|roc|miopen)\w{0,40}(alloc(ation)?_?failed|memory_?(alloc|error)|OutOfMemory)"
    r"|RESOURCE_EXHAUSTED.{0,200}(out of memory|\bOOM\b|(to|while) allocat)",
    re.IGNORECASE,
)
# NCCL and TensorFlow give the reason some lines below the error.
GPU_REASON = re.compile(r"(Cuda|HIP) failure.{0,20}out of memory|OOM when allocating")
# Bytes. A C++ stack can follow an error, and a peer's error is among the last words.
LONG_TAIL, SHORT_TAIL = 65536, 8192
ROOT_CAUSE = re.compile(r"(?>Root Cause.*?rank *: (\d{1,9})).*?exitcode *: (-?\d{1,9})", re.DOTALL)


class NotStartedError(Exception):
    def __init__(self, message: str, outcome: str = "not-started") -> None:
        super().__init__(message)
        self.outcome = outcome


def read_failure(place: Place, rank: int, code: int, at: str, log: str, text: str) -> Json:
    """`text` is the end of the log. The result is a `policy.evidence.Failure`."""
    errors = [each for each in EXCEPTION.finditer(text) if not ECHO.match(each[1])]
    if blamed := root_cause(code, text):
        rank, code = blamed
        # The log is shared by that worker's peers, which fail after it.
        errors = [each for each in errors if not PEER_ERROR.search(each[1])]
    raised = code in (1, 128 + signal.SIGABRT)
    out_of_memory = bool(raised and errors and _is_out_of_memory(errors[-1]))
    return {
        "node": place.node,
        "rank": rank,
        "exitCode": code,
        "at": at,
        "log": log,
        "pod": place.pod,
        "followsPeer": bool(raised and not out_of_memory and PEER_ERROR.search(text[-SHORT_TAIL:])),
        "gpuOutOfMemory": out_of_memory,
    }


def root_cause(code: int, text: str) -> tuple[int, int] | None:
    """The rank and the exit code of the worker that torchrun blames."""
    blamed = ROOT_CAUSE.search(text) if code == 1 else None
    return (int(blamed[1]), shell_code(int(blamed[2]))) if blamed else None


def _is_out_of_memory(error: re.Match[str]) -> bool:
    below = GPU_REASON.search(error.string, error.start())
    return bool(below or GPU_OUT_OF_MEMORY.search(error[1][:1000]))


def shell_code(status: int) -> int:
    """A death by a signal is 128 and its number."""
    return 128 - status if status < 0 else status


def last_line(text: str) -> str:
    """To follow a message."""
    lines = text.strip().splitlines()
    return f": {lines[-1]}" if lines else ""
