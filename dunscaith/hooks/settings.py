"""Reads what the shim has told the hooks about the job, which `node.hooks` writes."""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import NamedTuple


class Settings(NamedTuple):
    # The abstract address of the node's shim.
    socket: str
    # The directory of the job's ledger, and the file that marks an attempt that has started over.
    ledger: str
    started_over: str
    # The attempt's number, and the Unix time of its start.
    attempt: int
    began: float
    # Changes when the owner changes or resubmits the job.
    edition: str
    # Whether a rule runs the job again, and whether one does after its time limit.
    reruns: bool
    outlasts_limit: bool
    # The programs that the command names, if their end may be taken for the job's.
    programs: list[str]
    resume_args: list[str]
    # `resilience.rescue`, and the seconds between saves by the clock. None leaves either to the
    # hooks, and 0 turns those saves off.
    rescue: bool | None
    save_every: float | None
    # The file in which the supervisor puts what `clock` needs to know of earlier attempts and jobs.
    history: str
    # The scheduler's variable for the job's id, and that id.
    job_variable: str
    job: str

    def is_the_command(self) -> bool:
        return os.path.splitext(os.path.basename(sys.argv[0]))[0] in self.programs


def read() -> Settings | None:
    """Return the settings, or None in a process that is no part of the job.

    Call this only when training has begun. A warm start gets its variables after its imports.
    """
    settings = _parse(os.environ.get("DISPATCH_HOOKS", ""))
    # A job that this job has submitted inherits the variable.
    if settings and os.environ.get(settings.job_variable, settings.job) == settings.job:
        return settings
    return None


@functools.lru_cache(maxsize=1)
def _parse(text: str) -> Settings | None:
    return Settings(**json.loads(text)) if text else None
