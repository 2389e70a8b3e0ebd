"""Keeps a member of a sweep from resuming, or saving over, another member's checkpoints."""

from __future__ import annotations

import os
from pathlib import Path

from dunscaith.hooks import asking, ranks


def refuse_shared(directory: Path) -> None:
    """Raise if another member of this sweep has marked the directory as its own."""
    if not (mark := _mark(directory)):
        return
    for other in directory.glob(f"{mark.stem}.*"):
        if other != mark:
            raise RuntimeError(
                f"member {other.suffix[1:]} of this sweep saves in {directory} too; give each "
                "member a directory of its own, with an axis or $DISPATCH_JOB_ID in its name"
            )


def claim(directory: Path) -> None:
    """Mark a directory as this member's before a save.

    Of two members that race, at least one sees the other's mark.
    """
    refuse_shared(directory)
    if (mark := _mark(directory)) and ranks.is_first() and not mark.exists():
        directory.mkdir(parents=True, exist_ok=True)
        mark.touch()
        refuse_shared(directory)


def _mark(directory: Path) -> Path | None:
    sweep, index = map(os.environ.get, ("DISPATCH_SWEEP_ID", "DISPATCH_SWEEP_INDEX"))
    return directory / f".sweep-{sweep}.{index}" if sweep and asking.is_imported else None
