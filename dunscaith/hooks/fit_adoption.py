"""Recognises a Lightning fit that has no SaveOnStop, and chooses what it resumes."""

from __future__ import annotations

import csv
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from dunscaith.hooks import (
    adoption,
    channel,
    files,
    fit_saves,
    fit_spare,
    fit_steps,
    randomness,
    ranks,
    traits,
)
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.traits import Traits

LIMITS = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches")
# A number with one of these in its name may differ between two starts of one training.
INCIDENTAL = ("seed", "resume", "id", "port", "worker", "rank", "time", "timestamp", "attempt")
# The attributes by which the loggers are named, those of a directory first.
LOGGER_NAMES = ("_root_dir", "_name", "_version", "_project", "_experiment_name", "_run_name")
ONLY_WEIGHTS = (
    "this attempt would start over: an earlier one saved {path}, but that has only weights, so it "
    "cannot be resumed. Turn save_weights_only off, and to start afresh move it away"
)


def adopt(trainer: Any, wanted: Any) -> Adoption | None:
    """Take a fit on, once its ranks have met and before its callbacks are set up."""
    if fit_steps.is_tuning(trainer) or trainer.fast_dev_run or trainer.barebones:
        return None
    if reason := _obstacle(trainer):
        channel.note(f"they stand aside for Lightning: {reason}")
        return None
    adopted = adoption.adopt("Lightning", lambda: _describe(trainer), resumes_itself=bool(wanted))
    if adopted:
        # The writer may have a save still under way.
        adopted.before_leaving += [lambda: trainer.strategy.checkpoint_io.teardown()]
        adopted.before_leaving += [each.save for each in trainer.loggers]
    if adopted and adopted.entry.is_old:
        with channel.standing_aside("Lightning's directories"):
            _use_earlier_directories(trainer, adopted)
    return adopted


def spare_path(trainer: Any, adopted: Adoption) -> Path | None:
    """Choose the spare's path, which is the same in every attempt. Every rank must call this."""
    named = (each.dirpath for each in fit_saves.keepers(trainer) if each.dirpath)
    here = str(next(named, trainer.default_root_dir))
    here = os.path.abspath(here) if fit_saves.is_local(here) else here
    if earlier := adopted.entry.kept.get("spare"):
        here = os.path.dirname(earlier)
    path = fit_spare.path_for(ranks.gather(here)[0], adopted.entry.token)
    adopted.keep(spare=str(path or ""))
    return path


def resume_point(trainer: Any, adopted: Adoption, chosen: Any, spare: Path | None) -> Any:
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
            full = [path for path in full if path != str(spare)]
            own = newest = max(full, key=os.path.getmtime, default=None)
            own = own or next((path for path in reversed(entry.saves) if "://" in path), None)
            weights = next((path for path in whole if saves[path].get("weightsOnly")), None)
            is_new_choice = chosen and str(chosen) != entry.kept.get("told", str(chosen))
            if chosen and (is_new_choice or os.path.abspath(chosen) in full):
                own = own if fit_saves.is_local(chosen) and files.is_torn(Path(chosen)) else None
            goes_on = not chosen or os.path.abspath(chosen) == newest or own or not is_new_choice
            if goes_on and spare:
                files.refresh(spare.parent)
                own = str(spare) if fit_spare.is_newer(spare, newest) else own
    own, weights = ranks.gather((own, weights))[0]
    adopted.keep(told=str(chosen), directories=[str(each.dirpath) for each in keepers])
    if ranks.is_first():
        adopted.keep(tables=[each.version for each in _tables(trainer)])
    if own:
        files.refresh(Path(own).parent)
        if ranks.is_first():
            channel.say(f"resuming from {own}, which an earlier attempt of this job has saved")
    elif weights and not chosen:
        adoption.refuse(ONLY_WEIGHTS.format(path=weights))
    return own or chosen


def is_own(path: Any, adopted: Adoption) -> bool:
    """Tell whether this training has saved a checkpoint in full, without unpickling anything."""
    if path and os.path.isdir(path):  # of shards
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
    model, keepers = trainer.lightning_module, fit_saves.keepers(trainer)
    place = str(next(filter(None, (each.dirpath for each in keepers)), ""))
    adoption.check_renaming(place or trainer.default_root_dir)
    # A logger's version is its directory's last part, unless Lightning has numbered that.
    names = [[vars(each).get(key) for key in LOGGER_NAMES] for each in trainer.loggers]
    names = [[each for each in some if isinstance(each, (str, os.PathLike))] for some in names]
    if not place and trainer.loggers and "_root_dir" in vars(trainer.loggers[0]):
        place = os.path.join(*names[0])
    source = trainer.fit_loop._data_source.instance
    data = getattr(source, "dataset", None) if hasattr(source, "batch_sampler") else None
    hparams = [getattr(each, "hparams", {}) for each in (model, source)]
    limits = [getattr(trainer, each) for each in LIMITS]
    seen = [traits.glance(each, 3) for each in (*hparams, source if data is None else data)]
    size, rows = traits.sample(data)
    return Traits(
        place=place or trainer.default_root_dir,
        model=traits.digest(type(model).__name__, traits.shapes(model.parameters())),
        settings=traits.digest([sorted(_numbers(each)) for each in hparams], limits),
        hints=traits.digest(
            randomness.own_seed(), seen, names, [each.filename for each in keepers]
        ),
        size=size,
        rows=rows,
    )


def _numbers(hparams: Any, prefix: str = "") -> list[tuple[str, float]]:
    """List the numbers among the hyperparameters that belong to the training, by dotted name."""
    found = []
    for key, value in hparams.items():
        words = f"{key}".lower().split("_")
        if isinstance(value, (int, float)) and not any(w.rstrip("s") in INCIDENTAL for w in words):
            found.append((f"{prefix}{key}", value))
        elif isinstance(value, dict):
            found += _numbers(value, f"{prefix}{key}.")
    return found


def forget_stop(trainer: Any, adopted: Adoption, replaced_by: str = "") -> None:
    """Delete an earlier stop's checkpoint, which the script might take for the newest."""
    path, step = adopted.entry.kept.get("stop", ("", 0))
    is_old = path != replaced_by and step < trainer.global_step
    if ranks.is_first() and is_old and is_own(path, adopted):
        trainer.strategy.checkpoint_io.remove_checkpoint(path)
    if replaced_by:
        adopted.keep(stop=(replaced_by, trainer.global_step))


def _continue_table(logger: Any, version: Any) -> None:
    """Have a CSVLogger add to the earlier attempts' file, which it would delete or leave behind."""
    if logger._experiment is not None or version is None:
        return
    if not isinstance(logger._version, str):
        logger._version = version
    if (path := Path(logger.log_dir, "metrics.csv")).exists():
        aside = path.rename(path.with_name(".metrics.csv"))
        try:
            writer = logger.experiment
        finally:
            aside.rename(path)
        with path.open(newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


def _tables(trainer: Any) -> list[Any]:
    return [each for each in trainer.loggers if type(each).__name__ == "CSVLogger"]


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
    for table in zip(_tables(trainer), adopted.entry.kept.get("tables", ())):
        if ranks.is_first():
            _continue_table(*table)
