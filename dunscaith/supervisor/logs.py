"""Where the supervisor's output goes, and where its tasks' does."""

import os
from contextlib import suppress
from pathlib import Path

from dunscaith.records.record import Record


def say(message: str) -> None:
    """Write to the batch log, which a full disk must not make fatal."""
    with suppress(OSError):
        os.write(1, f"dunscaith: {message}\n".encode(errors="backslashreplace"))


def make_logs(record: Record, attempt: int) -> None:
    """With a `logDir` the files lie there, and the record has only a link to their directory."""
    paths, home = record.paths.attempt(attempt), record.job.log_home
    if home and not os.path.lexists(paths.logs):
        target = Path(home, f"attempt-{attempt}")
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            say(f"logDir cannot be written, so the logs go to {paths.logs}: {error}")
        else:
            record.make_directory(paths.directory)
            paths.logs.symlink_to(target)
    record.make_directory(paths.logs)
