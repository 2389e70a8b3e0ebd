"""Recognises a Trainer that has no SaveOnStop, and chooses what it resumes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from dunscaith.hooks import (
    adoption,
    attempt,
    channel,
    randomness,
    ranks,
    trainer_keeping,
    trainer_saves,
    traits,
)
from dunscaith.hooks.adoption import Adoption
from dunscaith.hooks.trainer_saves import Note, is_resumable, is_whole, read_note
from dunscaith.hooks.traits import Traits

HYPERPARAMETERS = (
    *("learning_rate", "num_train_epochs", "max_steps", "weight_decay", "optim", "warmup_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "lr_scheduler_type"),
)
ONLY_WEIGHTS = (
    "this attempt would start over: an earlier one saved {path}, but that has only weights, so it "
    "cannot be resumed. Turn save_only_model off, and to start afresh move it away"
)

_seed: int | None = None


def note_seed() -> None:
    """Keep the script's own seed, which a Trainer replaces as soon as it is made."""
    global _seed
    _seed = randomness.own_seed()


def adopt(trainer: Any, wanted: Any) -> Adoption | None:
    args = trainer.args
    if args.world_size != ranks.count():
        channel.note("they stand aside for Trainer: it does not train on all of torch's ranks")
        return None

    def describe() -> Traits:
        adoption.check_renaming(args.output_dir)
        model, values = trainer.model, (getattr(args, each, None) for each in HYPERPARAMETERS)
        size, rows = traits.sample(trainer.train_dataset)
        return Traits(
            place=os.path.abspath(args.output_dir),
            model=traits.digest(type(model).__name__, traits.shapes(model.parameters())),
            settings=traits.digest(type(trainer).__name__, *values),
            hints=traits.digest(_seed, args.seed, traits.glance(trainer.train_dataset, 3)),
            size=size,
            rows=rows,
        )

    return adoption.adopt("Trainer", describe, resumes_itself=bool(wanted))


def resume_point(trainer: Any, adopted: Adoption, wanted: Any) -> tuple[Note, str | None]:
    """Return the note for this training's saves, and what `resume_from_checkpoint` becomes.

    The training's own last save wins, unless the script names another than it did before.
    """
    args, entry = trainer.args, adopted.entry
    wanted = next(filter(None, ranks.gather(wanted)), None)
    wanted = _without_anothers_spare(wanted, entry.token)
    note = Note(attempt.job_id(), entry.token, str(wanted))
    # The directory may have the time of the start in its name.
    here = os.path.abspath(args.output_dir)
    places = [here, *(each for each in entry.kept.get("places", ()) if each != here)]
    adopted.keep(places=places)
    for place in places if args.should_save else ():
        trainer_saves.clear_stages(Path(place))
    if ranks.is_first():
        with channel.standing_aside("other trainings' checkpoints"):
            trainer_keeping.make_room(Path(here), entry, adopted.settings)
    ranks.wait_for_all()

    def is_own(path: Path) -> bool:
        found = read_note(path)
        return found.call == note.call and (wanted in (None, True) or found.told == note.told)

    def last_own(fits: Any) -> str | None:
        found = (trainer_saves.choose(each, lambda p: is_own(p) and fits(p)) for each in places)
        return next(filter(None, found), None)

    def is_good(path: Path) -> bool:
        """Another training that shares the directory may have replaced this one's best model."""
        best = is_resumable(path) and trainer_keeping.best_of(path)
        needs_best = best and args.load_best_model_at_end and not wanted
        return is_resumable(path) and not (needs_best and read_note(str(best)).call != note.call)

    if own := last_own(is_good):
        trainer_saves.say_once(
            f"resuming from {own}, which an earlier attempt of this job has saved"
        )
        return note, own
    if wanted is True:
        return note, _without_anothers_spare(trainer_saves.last_checkpoint(here), entry.token)
    if not wanted and (weights := last_own(lambda path: is_whole(path) and not is_resumable(path))):
        adoption.refuse(ONLY_WEIGHTS.format(path=weights))
    if entry.saves and not wanted:
        channel.note("an earlier attempt's checkpoint is gone or torn, so its training began again")
    return note, wanted


def _without_anothers_spare(wanted: Any, token: str) -> Any:
    """Return what the script would have found, if it has found the spare of its other training."""

    def is_anothers(path: Path) -> bool:
        note = read_note(path)
        return note.spare and note.job == attempt.job_id() and note.call != token

    is_path = isinstance(wanted, (str, os.PathLike)) and os.path.isdir(wanted)
    if not ranks.gather(is_path and ranks.is_first() and is_anothers(Path(wanted)))[0]:
        return wanted
    return trainer_saves.choose(Path(wanted).parent, lambda p: is_whole(p) and not is_anothers(p))


def refuse_after_first_epoch(trainer: Any, problem: str) -> None:
    """Refuse a resume that would go wrong. A first start, or one in the first epoch, is right."""
    steps = (
        len(trainer.callback_handler.train_dataloader) // trainer.args.gradient_accumulation_steps
    )
    if trainer.state.global_step >= steps:
        adoption.refuse(problem)
