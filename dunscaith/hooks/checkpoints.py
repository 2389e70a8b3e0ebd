"""Numbered checkpoints for a loop of your own, which a kill cannot leave half written."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dunscaith.hooks import attempt, channel, files, loop_saves, ranks, siblings
from dunscaith.hooks.staging import staging
from dunscaith.hooks.wrapping import replaced, wrapped

SEAL = ".whole"
# Seconds for which a rank waits for the others to look for a checkpoint too.
RENDEZVOUS_TIMEOUT = 5.0


class Checkpoint(NamedTuple):
    path: Path
    step: int


@contextmanager
def saving(directory: str | os.PathLike[str], step: int) -> Iterator[Path]:
    """Yield an empty directory to save a checkpoint in.

    Every rank must enter the block. The directory becomes `directory/step-N` once all ranks have
    left the block and the writes that they began in it have finished.
    """
    attempt.compare_found_steps()
    siblings.claim(Path(directory))
    target = Path(directory, f"step-{step}")
    with loop_saves.saving_whole(target), staging(target, _seal) as staged, ExitStack() as stack:
        staged.mkdir(exist_ok=True)
        if accelerator := getattr(sys.modules.get("accelerate"), "Accelerator", None):
            stack.enter_context(wrapped(accelerator, "save_state", _save_state_as_told))
        yield staged


def last_checkpoint(directory: str | os.PathLike[str]) -> Checkpoint | None:
    """Find the highest step that `saving` has completed in a directory, and that all ranks see."""
    siblings.refuse_shared(Path(directory))
    return find(Path(directory), "step", SEAL, lambda path: True)


def find(
    directory: Path, prefix: str, last_file: str, is_good: Callable[[Path], bool]
) -> Checkpoint | None:
    """Find the last good checkpoint, together with the other ranks if they all call this.

    Otherwise this rank chooses alone, and the first vote on stopping compares the ranks' choices.
    """
    if not ranks.is_alone() and ranks.all_come(RENDEZVOUS_TIMEOUT):
        return choose(directory, prefix, last_file, is_good)
    finished = (each for each in numbered(directory, prefix) if (each.path / last_file).exists())
    found = next((each for each in finished if is_good(each.path)), None)
    attempt.found_alone.setdefault(str(directory), found.step if found else None)
    return found


def choose(
    directory: Path, prefix: str, last_file: str, is_good: Callable[[Path], bool]
) -> Checkpoint | None:
    """Have one rank choose the highest good checkpoint that every rank has. All must call it.

    Where some ranks have a checkpoint but none is common to all, every rank raises an error.
    """
    here = {each.step: each for each in numbered(directory, prefix)}
    # Each candidate costs every rank one stat, and usually the first candidate is taken.
    step = ranks.largest(max(here, default=-1))
    views: dict[int, int | None] = {}
    while step >= 0:
        has = ranks.gather(step in here and (here[step].path / last_file).exists())
        judges = any(has) and has.index(True) == ranks.rank()
        if ranks.largest(int(judges and is_good(here[step].path))):
            if all(has):
                return here[step]
            views = views or {rank: step if each else None for rank, each in enumerate(has)}
            if ranks.is_first():
                channel.say(f"rank {has.index(False)} lacks {directory}/{prefix}-{step}")
        step = ranks.largest(max((each for each in here if each < step), default=-1))
    attempt.require_one_step(views, directory)
    return None


def numbered(directory: Path, prefix: str) -> list[Checkpoint]:
    """List the directories named PREFIX-N as they are now, the highest first."""
    files.refresh(directory)
    entries = list(os.scandir(directory)) if directory.exists() else []
    names = (entry.name for entry in entries if entry.is_dir())
    matches = filter(None, (re.fullmatch(rf"{prefix}-(\d+)", name) for name in names))
    found = (Checkpoint(directory / match[0], int(match[1])) for match in matches)
    return sorted(found, key=lambda each: -each.step)


def _seal(staged: Path, target: Path) -> None:
    """Mark a staged checkpoint as complete and publish it, moving an incomplete one aside."""
    (staged / SEAL).touch()
    if target.exists() and not (target / SEAL).exists():
        files.set_aside(target)
    files.publish(staged, target)


def _save_state_as_told(save: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Turn off accelerate's automatic naming, which ignores the directory that it is given."""
    if not (args[0] if args else kwargs.get("output_dir")):
        return save(accelerator, *args, **kwargs)
    with replaced(accelerator.project_configuration, automatic_checkpoint_naming=False):
        return save(accelerator, *args, **kwargs)
