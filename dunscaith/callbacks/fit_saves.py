"""Lightning's checkpoint files: where a stop saves, and which is the last whole one."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

from dunscaith.callbacks import files, ranks, siblings
from dunscaith.callbacks.wrapping import wrap


def make_atomic(trainer: Any) -> None:
    """Lightning writes under TMPDIR, and from another file system that is a copy."""
    writer = trainer.strategy.checkpoint_io
    writer = getattr(writer, "checkpoint_io", writer)  # within AsyncCheckpointIO
    kinds = {kind.__name__ for kind in type(writer).__mro__}
    if "TorchCheckpointIO" in kinds and "XLACheckpointIO" not in kinds:
        wrap(writer, "save_checkpoint", _save_whole)


def keepers(trainer: Any) -> list[Any]:
    """The ModelCheckpoints, those that are best to resume from first."""
    found = [each for each in trainer.checkpoint_callbacks if hasattr(each, "last_model_path")]
    return sorted(found, key=lambda each: (each.save_weights_only, not each.save_last))


def save_last(trainer: Any, directory_lasts: bool) -> None:
    """A directory that a logger has numbered is not the next attempt's, so it gets a link."""
    own = _own_file(trainer)
    keeper = next(iter(keepers(trainer)), None)
    path = trainer.strategy.broadcast(_last_name(trainer, keeper) if keeper else str(own))
    if keeper and keeper.save_last:
        keeper.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    if keeper and not directory_lasts and ranks.is_first() and _is_local(path):
        link = own.parent / files.STAGE / own.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.abspath(path))
        link.replace(own)
        files.clear_stage(own.parent)


def resume_point(trainer: Any, wanted: Any, chosen: Any) -> Any:
    """Mends Lightning's choice for `ckpt_path`, where that means the last checkpoint."""
    if not _is_local(chosen):
        return chosen
    if wanted == "last":
        found = [path for each in keepers(trainer) for path in each._find_last_checkpoints(trainer)]
        paths = [Path(path) for path in (*found, chosen, _own_file(trainer)) if path]
    elif chosen and Path(chosen).match("last*.ckpt") and files.is_torn(Path(chosen)):
        paths = [Path(chosen)]
    else:
        return chosen
    present = [path for path in paths if os.path.lexists(path)]
    if not present:
        return chosen
    for path in present:
        siblings.refuse_shared(path.parent)
    beside = [each for path in present if files.is_torn(path) for each in _beside(path)]
    whole = [path for path in (*present, *beside) if not files.is_torn(path)]
    return str(max(whole, key=os.path.getmtime)) if whole else None


def set_torn_aside(trainer: Any) -> None:
    for keeper in keepers(trainer):
        for path in map(Path, keeper._find_last_checkpoints(trainer)):
            if path.is_file() and files.is_torn(path):
                files.set_aside(path)


def _beside(path: Path) -> list[Path]:
    return list(path.parent.glob(f"*{path.suffix}"))


def _save_whole(save: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_local(path):
        save(checkpoint, path, *args, **kwargs)
        return
    target = Path(path)
    staged = target.parent / files.STAGE / target.name
    if target.match("last*"):
        siblings.claim(target.parent)
    files.clear_stage(target.parent)
    save(checkpoint, str(staged), *args, **kwargs)
    files.publish(staged, target)


def _last_name(trainer: Any, keeper: Any) -> str:
    """Never a file of another run's."""
    ours = {os.path.abspath(path) for path in (keeper.last_model_path, trainer.ckpt_path) if path}
    stem = os.path.join(keeper.dirpath, keeper.CHECKPOINT_NAME_LAST)
    versions = (f"-v{number}" if number else "" for number in itertools.count())
    paths = (f"{stem}{version}{keeper.FILE_EXTENSION}" for version in versions)
    return next(path for path in paths if os.path.abspath(path) in ours or not os.path.exists(path))


def _own_file(trainer: Any) -> Path:
    job = os.environ.get("DISPATCH_JOB_ID", "job")
    return Path(trainer.default_root_dir, "checkpoints", f"stopped-{job}.ckpt")


def _is_local(path: Any) -> bool:
    return "://" not in str(path)
