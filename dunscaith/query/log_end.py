"""Reads a log from its end, as a terminal would show it. Only the lines that are used cost time."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from dunscaith.records.disk import Disk

TAIL = 16 * 1024
# What a progress bar sends to colour itself and to move the cursor.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")
_TORCHRUN_LOG = re.compile(
    r"torch[./]distributed[./](elastic[./]multiprocessing[./]api|run)\b[^\"]*$"
)
_TORCHRUN_REPORT = re.compile(r"failed \(exitcode: -?\d+\) local_rank")


def last_line(disk: Disk, log: Path) -> str | None:
    return next(_backwards(disk.tail(log, TAIL)), None)


def last_words(disk: Disk, log: Path) -> Iterator[str]:
    """Yield a failed task's lines, the last first, without torchrun's.

    A torchrun that a shell starts writes to the same log as its workers, and its failure report
    would hide a worker's error.
    """
    text = disk.tail(log, TAIL)
    reports = [each.start() for each in _TORCHRUN_REPORT.finditer(text)]
    before = text[: reports[-1]].rpartition("\n")[0] if reports else ""
    own = (line for line in _backwards(before) if not _TORCHRUN_LOG.search(line))
    return chain([last], own) if (last := next(own, None)) else _backwards(text)


def _backwards(text: str) -> Iterator[str]:
    """Yield the lines that are not blank, with only the last text of one that was redrawn."""
    for line in reversed(text.split("\n")):
        if states := [*filter(str.strip, _TERMINAL_CODE.sub("", line).split("\r"))]:
            yield states[-1].rstrip()
