"""Decides where a stop saves a Lightning checkpoint, and finds the last complete one."""

from __future__ import annotations

import hashlib
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import attempt, files, ranks, siblings
from dunscaith.hooks.staging import staging
from dunscaith.hooks.wrapping import wrap

SHARDING = ("FSDP", "DeepSpeed", "ModelParallel")


def make_atomic(trainer: Any) -> None:
    """Make Lightning's saves atomic.

    Lightning writes under TMPDIR and then moves the file, which between two file systems is a copy.
    """
    writer = writer_of(trainer)
    kinds = {kind.__name__ for kind in type(writer).__mro__}
    if "TorchCheckpointIO" in kinds and "XLACheckpointIO" not in kinds:
        wrap(writer, "save_checkpoint", _save_whole)
    # A strategy that shards its checkpoints has all ranks write, and not through that writer.
    savers = [kind for kind in type(trainer.strategy).__mro__ if "save_checkpoint" in vars(kind)]
    if any(kind.__name__.startswith(SHARDING) for kind in savers):
        wrap(trainer.strategy, "save_checkpoint", _save_shards)


def writer_of(trainer: Any) -> Any:
    """Return what writes the checkpoints, which an AsyncCheckpointIO only calls in a thread."""
    writer = trainer.strategy.checkpoint_io
    return getattr(writer, "checkpoint_io", writer)


def keepers(trainer: Any) -> list[Any]:
    """Return the trainer's ModelCheckpoint callbacks, with the best to resume from first."""
    found = [each for each in trainer.checkpoint_callbacks if hasattr(each, "last_model_path")]
    return sorted(found, key=lambda each: (each.save_weights_only, not each.save_last))


def save_last(trainer: Any, directory_lasts: bool, resumed: Any) -> str:
    """Save the checkpoint for a stop, and return its path.

    A directory that a logger has numbered changes with each attempt, so a link from a fixed path
    leads to the file. The checkpoint `resumed` may be replaced.
    """
    own = _own_file(trainer)
    keeper = next(iter(keepers(trainer)), None)
    path = ranks.gather(_last_name(keeper, resumed) if keeper else str(own))[0]
    if keeper and keeper.save_last:
        keeper.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    if keeper and not directory_lasts and ranks.is_first() and is_local(path):
        _link(own, path)
    return path


def home(trainer: Any) -> Path:
    """Return a directory of the run's checkpoints that is the same in every attempt."""
    named = [each.dirpath for each in keepers(trainer)[:1] if vars(each).get("dunscaith_named")]
    return Path(named[0]) if named and is_local(named[0]) else _own_file(trainer).parent


def refresh(trainer: Any, wanted: Any) -> None:
    """Note which directories the user named, before Lightning fills in the others.

    Also refresh this host's NFS view of each directory that may hold a checkpoint.
    """
    for keeper in keepers(trainer):
        vars(keeper).setdefault("dunscaith_named", bool(keeper.dirpath))
    named = [keeper.dirpath for keeper in keepers(trainer)]
    for path in filter(is_local, filter(None, (*named, _own_file(trainer).parent, wanted))):
        files.refresh(path)


def is_resumed(trainer: Any, path: Any) -> bool:
    """Tell whether this is a file that `ckpt_path="last"` would take."""
    lasts = tuple(keeper.CHECKPOINT_NAME_LAST for keeper in keepers(trainer))
    return Path(path).name.startswith(lasts) or Path(path) == _own_file(trainer)


def record(trainer: Any, call: str, path: Any) -> None:
    """Note where this job's call of `fit` has saved, for a script that names another checkpoint."""
    pointer, target = _pointer(trainer, call), os.fsencode(os.path.abspath(path))
    for other in pointer.parent.glob(f".dunscaith-{attempt.job_id()}-*"):
        if other != pointer and other.read_bytes() == target:
            other.unlink()
    if is_local(path) and is_local(trainer.default_root_dir) and not call.endswith(" last"):
        pointer.parent.mkdir(parents=True, exist_ok=True)
        (draft := pointer.with_suffix(".tmp")).write_bytes(target)
        draft.replace(pointer)


def saved_by(trainer: Any, call: str) -> str | None:
    """Return what an earlier attempt of this job has saved in the same call of `fit`."""
    with suppress(OSError):
        path = os.fsdecode(_pointer(trainer, call).read_bytes())
        if os.path.exists(path):
            return path
    return None


def forget_at_success(trainer: Any, call: str) -> None:
    """Have a job that is run again after its success start where it is told to."""
    attempt.at_success(_pointer(trainer, call).absolute().unlink)


def resume_point(trainer: Any, wanted: Any, chosen: Any) -> Any:
    """Correct Lightning's choice for a `ckpt_path` that means the last checkpoint.

    Return the newest complete checkpoint, or None if all are torn.
    """
    if not is_local(chosen):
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


def _pointer(trainer: Any, call: str) -> Path:
    """Return the file that records where this job's call of `fit` has saved."""
    digest = hashlib.sha256(os.fsencode(call)).hexdigest()[:8]
    return home(trainer) / f".dunscaith-{attempt.job_id()}-{digest}"


def _link(link: Path, path: Any) -> None:
    draft = link.with_name(f".{link.name}.tmp")
    link.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    draft.symlink_to(os.path.abspath(path))
    draft.replace(link)


def _beside(path: Path) -> list[Path]:
    return list(path.parent.glob(f"*{path.suffix}"))


def _save_whole(save: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not is_local(path):
        save(checkpoint, path, *args, **kwargs)
        return
    target = Path(path)
    staged = target.parent / files.stage_name / target.name
    if target.match("last*"):
        siblings.claim(target.parent)
    files.clear_stage(target.parent)
    save(checkpoint, str(staged), *args, **kwargs)
    files.publish(staged, target)
    files.clear_stage(target.parent)


def _save_shards(save: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    path = ranks.gather(str(filepath))[0]
    if not is_local(path):
        save(checkpoint, path, *args, **kwargs)
        return
    if Path(path).match("last*"):
        siblings.claim(Path(path).parent)
    with staging(Path(path), files.replace) as staged:
        save(checkpoint, str(staged), *args, **kwargs)


def _last_name(keeper: Any, resumed: Any) -> str:
    """Return the path for this run's last checkpoint, never that of another run's file."""
    paths = (keeper.save_last and keeper.last_model_path, resumed)
    ours = {os.path.abspath(path) for path in paths if path}
    stem = os.path.join(keeper.dirpath, keeper.CHECKPOINT_NAME_LAST)
    versions = (f"-v{number}" if number else "" for number in itertools.count())
    names = (f"{stem}{version}{keeper.FILE_EXTENSION}" for version in versions)
    return next(path for path in names if os.path.abspath(path) in ours or not os.path.exists(path))


def _own_file(trainer: Any) -> Path:
    return Path(trainer.default_root_dir, "checkpoints", f"stopped-{attempt.job_id()}.ckpt")


def is_local(path: Any) -> bool:
    return "://" not in str(path)
