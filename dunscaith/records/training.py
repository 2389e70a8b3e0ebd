"""Reads and writes what the hooks have counted in an attempt, and reads the job's ledger.

Neither is part of the job's state, so a file that is missing or damaged only means no steps.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.policy.training import Counts, Run
from dunscaith.records.record import Record
from dunscaith.records.reports import read_reports
from dunscaith.spec.words import State

# In bytes.
LONGEST_FILE = 1 << 20
DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError)


def write_counts(record: Record, attempt: int, counts: Counts, is_final: bool) -> None:
    paths, data = record.paths.attempt(attempt), counts.model_dump_json().encode() + b"\n"
    if is_final:
        record.disk.write(paths.final_counts, data)
    else:
        record.disk.write_cache(paths.counts, data)


def read_counts(record: Record, attempt: int) -> Counts:
    """Read an attempt's counts. If its supervisor was lost, the surviving shims have the last."""
    paths, state = record.paths.attempt(attempt), record.state.attempts[attempt - 1]
    counts = Counts()
    with suppress(OSError, ValueError):
        names = record.listing(paths.directory) if state.claim else []
        if paths.final_counts.name in names:
            return _read(record, paths.final_counts)
        if paths.counts.name in names:
            counts = _read(record, paths.counts)
            for task in read_reports(record, attempt).tasks:
                counts = counts.continued(task.counts) if task.counts else counts
    return counts


def read_runs(record: Record) -> list[Run]:
    return [
        Run(
            read_counts(record, each.number),
            is_over=each.end is not None,
            has_succeeded=bool(each.end and each.end.decision.state is State.SUCCEEDED),
        )
        for each in record.state.attempts
    ]


def last_success(record: Record) -> int:
    """Return the number of the last attempt that succeeded, or 0."""
    ends = (each for each in record.state.attempts if each.end)
    done = (each.number for each in ends if each.end and each.end.decision.state is State.SUCCEEDED)
    return max(done, default=0)


def ledger_of(record: Record) -> Path:
    return record.paths.ledger(last_success(record) + 1)


def savers(record: Record) -> list[str] | None:
    """List the programs whose loop has a save that is still there, or return None if none saved."""
    found: list[str] | None = None
    for entry in _entries(record):
        with suppress(*DAMAGED):
            paths = (save.get("renamed", path) for path, save in entry["saves"].items())
            # An image's paths mean nothing here.
            if any(record.job.containers or os.path.exists(path) for path in paths):
                found = [*(found or ()), *map(str, entry["kept"].get("started", []))]
    return found


def remove_kept(record: Record) -> None:
    """Delete the spare checkpoints, and the links that `hooks.trainer_keeping` has made."""
    for entry in _entries(record):
        with suppress(*DAMAGED):
            for place in entry["kept"].get("places", ()):
                record.disk.remove_tree(Path(place, f"_kept-{record.id}"))
                for name in record.disk.names(Path(place)):
                    if _is_spare(record, Path(place, name)):
                        record.disk.remove_tree(Path(place, name))
            if (spare := Path(entry["kept"].get("spare", ""))).name.startswith(".spare-"):
                record.disk.remove_tree(spare)
                record.disk.discard(spare)


def _is_spare(record: Record, checkpoint: Path) -> bool:
    with suppress(*DAMAGED):
        note = json.loads(record.disk.last_bytes(checkpoint / ".dunscaith.json", LONGEST_FILE))
        return bool(note["spare"] and note["job"] == record.id)
    return False


def _entries(record: Record) -> list[Any]:
    """Read the entries for trainings, which `hooks.ledger` writes."""
    entries, directory = [], ledger_of(record)
    for name in (each for each in record.disk.names(directory) if each.startswith("training")):
        with suppress(*DAMAGED):
            entries.append(json.loads(record.disk.last_bytes(directory / name, LONGEST_FILE)))
    return entries


def _read(record: Record, path: Path) -> Counts:
    return Counts.model_validate_json(record.disk.last_bytes(path, LONGEST_FILE))
