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
EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)* *([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
GPU_OUT_OF_MEMORY = re.compile(r"torch\.(cuda\.)?OutOfMemoryError|.*(CUDA|HIP).* out of memory")
ROOT_CAUSE = re.compile(r"(?>Root Cause.*?rank *: (\d{1,9})).*?exitcode *: (-?\d{1,9})", re.DOTALL)


class NotStartedError(Exception):
    def __init__(self, message: str, outcome: str = "not-started") -> None:
        super().__init__(message)
        self.outcome = outcome


def read_failure(place: Place, rank: int, code: int, at: str, log: str, text: str) -> Json:
    """`text` is the end of the log. The result is a `policy.evidence.Failure`."""
    if code == 1 and (blamed := ROOT_CAUSE.search(text)):
        rank, code = int(blamed[1]), shell_code(int(blamed[2]))
    errors = [each for each in EXCEPTION.findall(text) if "ChildFailedError" not in each]
    raised = code in (1, 128 + signal.SIGABRT)
    out_of_memory = bool(raised and errors and GPU_OUT_OF_MEMORY.match(errors[-1]))
    return {
        "node": place.node,
        "rank": rank,
        "exitCode": code,
        "at": at,
        "log": log,
        "pod": place.pod,
        "followsPeer": bool(raised and not out_of_memory and PEER_ERROR.search(text)),
        "gpuOutOfMemory": out_of_memory,
    }


def shell_code(status: int) -> int:
    """A death by a signal is 128 and its number."""
    return 128 - status if status < 0 else status


def last_line(text: str) -> str:
    """To follow a message."""
    lines = text.strip().splitlines()
    return f": {lines[-1]}" if lines else ""
