"""Recognises a Lightning fit that has no SaveOnStop, and chooses what it resumes."""

from __future__ import annotations

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import adoption, channel, files, fit_saves, ledger, randomness, ranks
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.ledger import Traits

LIMITS = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches")
# A hyperparameter with one of these in its name may differ between two starts of one training.
INCIDENTAL = ("dir", "path", "name", "seed", "resume", "ckpt", "checkpoint", "id", "port", "worker")
ONLY_WEIGHTS = (
    "this attempt would start over: an earlier one saved {path}, but that has only weights, so it "
    "cannot be resumed. Turn save_weights_only off, and to start afresh move it away"
)


def adopt(trainer: Any, wanted: Any) -> Adoption | None:
    """Take a fit on, once its ranks have met and before its callbacks are set up."""
    is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    if is_tuning or trainer.fast_dev_run or trainer.barebones:
        return None
    if reason := _obstacle(trainer):
        channel.note(f"they stand aside for Lightning: {reason}")
        return None
    adopted = adoption.adopt("Lightning", lambda: _describe(trainer), resumes_itself=bool(wanted))
    if adopted and adopted.entry.is_old:
        _use_earlier_directories(trainer, adopted)
    return adopted


def resume_point(trainer: Any, adopted: Adoption, chosen: Any) -> Any:
    """Return the checkpoint to resume in place of the script's choice. Every rank must call this.

    The training's own last save wins, unless the script has found a save by itself.
    """
    entry, keepers = adopted.entry, fit_saves.keepers(trainer)
    own = weights = None
    if ranks.is_first():
        with channel.standing_aside("Lightning's resume"):
            saves = entry.existing_saves()
            whole = [path for path in saves if not files.is_torn(Path(path))]
            full = [path for path in whole if is_own(path, adopted)]
            own = max(full, key=os.path.getmtime, default=None)
            own = own or next((path for path in reversed(entry.saves) if "://" in path), None)
            weights = next((path for path in whole if saves[path].get("weightsOnly")), None)
            is_new_choice = chosen and str(chosen) != entry.kept.get("told", str(chosen))
            if chosen and (is_new_choice or os.path.abspath(chosen) in full):
                own = own if fit_saves.is_local(chosen) and files.is_torn(Path(chosen)) else None
    own, weights = ranks.gather((own, weights))[0]
    adopted.keep(told=str(chosen), directories=[str(each.dirpath) for each in keepers])
    if own:
        files.refresh(Path(own).parent)
        if ranks.is_first():
            channel.say(f"resuming from {own}, which an earlier attempt of this job has saved")
    elif weights and not chosen:
        adoption.refuse(ONLY_WEIGHTS.format(path=weights))
    return own or chosen


def is_own(path: Any, adopted: Adoption) -> bool:
    """Tell whether this training has saved a checkpoint in full, without unpickling anything."""
    if os.path.isdir(path):  # of shards
        save = adopted.entry.saves.get(os.path.abspath(path))
        return bool(save and not save.get("weightsOnly"))
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(adopted.entry.token.encode() in archive.read(name) for name in names)
    return False


def _obstacle(trainer: Any) -> str:
    if type(trainer.strategy.launcher).__name__ in ("_MultiProcessingLauncher", "_XLALauncher"):
        return 'its strategy starts processes that cannot be stopped; use strategy="ddp"'
    if trainer.world_size != ranks.count():
        return "it does not train on all of torch's ranks"
    return ""


def _describe(trainer: Any) -> Traits:
    model, named = trainer.lightning_module, [each.dirpath for each in fit_saves.keepers(trainer)]
    place = str(next(filter(None, named), trainer.default_root_dir))
    adoption.check_renaming(place)
    source = trainer.fit_loop._data_source.instance
    values = [sorted(_plain_values(getattr(each, "hparams", {}))) for each in (model, source)]
    lasting = [[(k, v) for k, v in each if not _is_incidental(k)] for each in values]
    return Traits(
        place=place,
        model=ledger.digest(type(model).__name__, ledger.shapes(model.parameters())),
        settings=ledger.digest(lasting, *(getattr(trainer, each) for each in LIMITS)),
        hints=ledger.digest(
            randomness.own_seed(), values, adoption.sample(getattr(source, "dataset", None))
        ),
    )


def _plain_values(hparams: Any, prefix: str = "") -> list[tuple[str, str]]:
    """List the numbers and the text among the hyperparameters, with their dotted names."""
    found = []
    for key, value in hparams.items():
        if isinstance(value, (int, float, str)):
            found.append((f"{prefix}{key}", repr(value)))
        elif isinstance(value, dict):
            found += _plain_values(value, f"{prefix}{key}.")
    return found


def _is_incidental(name: str) -> bool:
    return any(word.rstrip("s") in INCIDENTAL for word in name.lower().replace(".", "_").split("_"))


def _use_earlier_directories(trainer: Any, adopted: Adoption) -> None:
    """Save where the earlier attempts did, or ModelCheckpoint would forget its best ones."""
    for keeper, directory in zip(
        fit_saves.keepers(trainer), adopted.entry.kept.get("directories", ())
    ):
        keeper.dirpath = keeper.dirpath or directory
    for each in trainer.callbacks:
        # LightningCLI refuses to start where its config file is already there.
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(each).__mro__):
            each.overwrite = True
