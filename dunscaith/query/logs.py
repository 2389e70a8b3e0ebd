"""Finds and reads what a job's tasks have printed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dunscaith.frozen import frozen
from dunscaith.node.protocol import LOG_NAME
from dunscaith.query.pods import Pod, pods_of
from dunscaith.records.record import Record

BLOCK = 1 << 20
# In place of an attempt's number.
ALL = "all"


@frozen
class Log:
    attempt: int
    label: str
    path: Path


@frozen
class Choice:
    """A filter on a job's logs."""

    node: str | None = None
    rank: int | None = None
    # Empty means every pod.
    pods: tuple[Pod, ...] = ()


def latest_attempt(record: Record) -> int:
    """Return the last attempt that ran or failed to launch, or else the pending attempt."""
    for attempt in reversed(record.state.attempts):
        if attempt.claim or record.disk.modified(record.paths.attempt(attempt.number).batch_log):
            return attempt.number
    return record.state.attempt.number


def task_logs(record: Record, attempt: int, choice: Choice) -> list[Log]:
    """List an attempt's task logs by rank. Under torchrun the nodes' own logs come first."""
    directory, job = record.paths.attempt(attempt).logs, record.job_at(attempt)
    pods = choice.pods or pods_of(record, attempt)
    by_name = {pod.name if job.roles else pod.node(attempt): pod for pod in pods}
    logs = []
    for match in filter(None, map(LOG_NAME.fullmatch, record.disk.names(directory))):
        name, node, kind, number = match[1], match[2], match[3], int(match[4])
        pod = by_name.get(name or node)
        if not (directory / match[0]).is_file():
            continue
        torchrun = job.parts[pod.part if pod else 0].torchrun
        ranked_kind = "rank" if job.is_batch or (torchrun and torchrun.wraps_workers) else "task"
        rank = number if kind == ranked_kind else None
        if (pod or not choice.pods) and choice.node in (None, node) and choice.rank in (None, rank):
            label = pod.name if pod and (job.roles or job.service) else node
            ranked = rank is not None and (kind == "rank" or label == node)
            log = Log(attempt, f"{label} rank {rank}" if ranked else label, directory / match[0])
            logs.append(((pod.part if pod else 0, rank is not None, number), log))
    return [log for _, log in sorted(logs, key=lambda pair: pair[0])]


def launch_logs(record: Record, attempt: int) -> list[Log]:
    """List the batch and step logs, which are the only logs of an attempt that did not start."""
    paths = record.paths.attempt(attempt)
    found = (path for path in (paths.batch_log, paths.step_log) if path.is_file())
    return [Log(attempt, path.stem, path) for path in found]


class Reader:
    """Reads the new text of logs in whole lines, so that lines of two logs never mix."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def skip_to_tail(self, log: Log, lines: int) -> None:
        with log.path.open("rb") as file:
            self._offsets[log.path] = _start_of_tail(file, lines)

    def read(self, log: Log, final: bool) -> Iterator[bytes]:
        """Yield the lines added since the last read. `final` includes an unfinished last line."""
        # Opened afresh each time, which is what makes NFS show another host's writes.
        with log.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            while (offset := self._offsets.get(log.path, 0)) < size:
                file.seek(offset)
                block = file.read(min(BLOCK, size - offset))
                end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                if not end and not (block and (final or len(block) == BLOCK)):
                    return
                self._offsets[log.path] = offset + (end or len(block))
                unended = not end and offset + len(block) == size
                yield block + b"\n" if unended else block[: end or None]


def _start_of_tail(file: BinaryIO, lines: int) -> int:
    """Return the offset at which the last `lines` lines of a file start."""
    size = file.seek(0, os.SEEK_END)
    if not lines:
        return size
    end = size - 1  # a final newline starts no line
    while end > 0:
        start = file.seek(max(end - 65536, 0))
        block = file.read(end - start)
        at = len(block)
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            if not (lines := lines - 1):
                return start + at + 1
        end = start
    return 0
