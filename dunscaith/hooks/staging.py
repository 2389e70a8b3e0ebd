"""Has all ranks write a checkpoint under `.saving/`, and renames it once all have finished."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dunscaith.hooks import files, ranks, writers


@contextmanager
def staging(target: Path, publish: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Yield the path to write in place of `target`. Every rank must enter the block."""
    directory = target.parent
    names, tokens = zip(*ranks.gather((target.name, uuid.uuid4().hex[:8])))
    if len(set(names)) > 1:
        raise RuntimeError(f"the ranks save different steps: {', '.join(sorted(set(names)))}")
    # The name is new, so no NFS client has cached it as absent or confuses it with an earlier save.
    stage = directory / files.stage_name / ("" if ranks.is_alone() else tokens[0])
    is_first_on_disk, staged = _make_stage(directory, stage), stage / target.name
    with writers.awaited(staged):
        yield staged
    ranks.wait_for_all()
    if is_first_on_disk:
        files.refresh(staged)
    if not ranks.largest(int(is_first_on_disk and bool(files.under(staged)))):
        raise RuntimeError(f"nothing was written to {staged}, so {target} is not saved")
    if ranks.is_first():
        publish(staged, target)
        # A subclass of Trainer may write beside the checkpoint that it is given.
        for other in stage.iterdir() if publish is files.publish else ():
            publish(other, directory / other.name)
        files.clear_stage(directory)
    ranks.wait_for_all()
    if is_first_on_disk and not ranks.is_first():
        files.refresh(staged)
        with suppress(FileNotFoundError):
            publish(staged, target)
        files.clear_stage(directory)
    ranks.wait_for_all()
    files.refresh(target)


def _make_stage(directory: Path, stage: Path) -> bool:
    """Have the lowest rank on each disk make the stage. Return whether this rank is one of them.

    On a shared file system that is rank 0 alone.
    """
    maker, is_first_on_disk = 0, False
    while maker < ranks.count():
        if maker == ranks.rank():
            is_first_on_disk = True
            files.refresh(directory / files.stage_name)
            files.clear_stage(directory)
            stage.mkdir(parents=True, exist_ok=True)
        ranks.wait_for_all()
        files.refresh(stage)
        maker = -ranks.largest(
            -(ranks.count() if is_first_on_disk or stage.is_dir() else ranks.rank())
        )
    return is_first_on_disk
