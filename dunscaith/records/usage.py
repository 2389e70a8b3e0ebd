"""Reads and writes what an attempt has used. A missing or damaged file only means no figures."""

from contextlib import suppress

from dunscaith.policy.usage import Usage
from dunscaith.records.disk import Disk
from dunscaith.records.paths import AttemptPaths

# In bytes.
LONGEST_FILE = 1 << 12


def write_usage(disk: Disk, paths: AttemptPaths, usage: Usage) -> None:
    disk.write_cache(paths.usage, usage.model_dump_json().encode() + b"\n")


def read_usage(disk: Disk, paths: AttemptPaths, is_running: bool = False) -> Usage | None:
    with suppress(OSError, ValueError):
        usage = Usage.model_validate_json(disk.last_bytes(paths.usage, LONGEST_FILE))
        return usage if is_running else usage.model_copy(update={"idle_gpus": 0, "idle_seconds": 0})
    return None
