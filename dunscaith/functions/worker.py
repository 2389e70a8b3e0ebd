"""Makes a job's call in each of its ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dunscaith.functions.archive import unpack
from dunscaith.functions.outcome import open_own, write_exception, write_value
from dunscaith.records.paths import JobPaths


def command(name: str) -> list[str]:
    """Return a call's command. With -P, no file in its directory can hide a module of ours.

    Python ignores the name, which keeps two calls from passing for the same work.
    """
    return [sys.executable, "-P", f"-Xcall={name}", "-m", "dunscaith.functions"]


def own_paths() -> JobPaths:
    """Return the record of the job that this process is part of."""
    return JobPaths(Path(os.environ["DISPATCH_STOP_FILE"]).parents[2])


def call_each(function: Callable[..., object], *calls: tuple[object, ...]) -> list[object]:
    """Make the calls of one chunk of a `map`."""
    return [function(*arguments) for arguments in calls]


def run() -> None:
    """Store rank 0's value, or any rank's exception. That is raised again, so the rules apply."""
    paths, attempt = own_paths(), int(os.environ["DISPATCH_ATTEMPT"])
    sweep, index = os.environ.get("DISPATCH_SWEEP_ID"), os.environ.get("DISPATCH_SWEEP_INDEX")
    rank, pid = int(os.environ.get("RANK", 0)), os.getpid()
    # Lightning may start this command again for its other devices, and changes only LOCAL_RANK.
    is_first = rank == int(os.environ.get("LOCAL_RANK", 0)) == 0
    try:
        with open_own((paths.root.job(sweep) if sweep else paths).function) as file:
            call = unpack(file, index, paths.snapshot)
        value = call()
        if is_first and os.getpid() == pid:
            write_value(paths.returned(attempt), value)
    except BaseException as error:
        with suppress(Exception):  # the function's own error is the one to show
            if os.getpid() == pid:
                write_exception(paths.raised(attempt, rank), error)
        raise
