"""Saves and finds Trainer's `checkpoint-N` directories. Only a complete one gets that name."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from transformers import trainer_utils

from dunscaith.hooks import attempt, channel, checkpoints, files, ranks, siblings
from dunscaith.hooks.staging import staging
from dunscaith.hooks.wrapping import replaced, wrapped

PREFIX, STATE, NOTE = "checkpoint", "trainer_state.json", ".dunscaith.json"
# How the names of the files begin that `save_only_model` leaves out.
TRAINING_STATE = ("optimizer", "scheduler", "rng_state", "global_step")


class Note(NamedTuple):
    """What a checkpoint records for the next attempt, beyond what Trainer does."""

    job: str = ""
    # Which call of `train` saved it, and what that call was told to resume from. The latter is
    # emptied when the job succeeds, so that a job that is run again starts where it is told to.
    # An adopted training has the token of its entry in the ledger as its call.
    call: int | str = 0
    told: str = ""
    # Only a stop made this save, so it cannot be the best checkpoint.
    extra: bool = False
    # A rescue or the clock made it. Any later save replaces it, and it is in no rotation.
    spare: bool = False
    # What was still to be done for this step.
    evaluate: bool = False
    save: bool = False
    end_epoch: bool = False


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Find the last complete checkpoint, as `get_last_checkpoint` would.

    The directory need not exist.
    """
    found = checkpoints.find(Path(output_dir), PREFIX, STATE, is_whole)
    return str(found.path) if found else None


def path_of(output_dir: str, step: int) -> str:
    return os.path.join(output_dir, f"{PREFIX}-{step}")


def choose(directory: str | Path, is_good: Callable[[Path], bool]) -> str | None:
    """Find the last good checkpoint that every rank has. All must call this."""
    found = checkpoints.choose(Path(directory), PREFIX, STATE, is_good)
    return str(found.path) if found else None


def read_note(checkpoint: str | Path) -> Note:
    with suppress(FileNotFoundError, ValueError):
        stored = json.loads(Path(checkpoint, NOTE).read_bytes())
        return Note(**{key: stored[key] for key in Note._fields if key in stored})
    return Note()


def resume_point(args: Any, wanted: Any, note: Note) -> Any:
    """Return what `resume_from_checkpoint` becomes, which is the same on every rank."""
    directory = Path(args.output_dir)
    siblings.refuse_shared(directory)
    attempt.at_success(functools.partial(_forget_what_was_told, directory.absolute()))
    torn = _set_torn_aside(args)
    wanted_by_rank = ranks.gather(wanted)
    wanted = next(filter(None, wanted_by_rank), wanted_by_rank[0])
    if wanted is False:
        return wanted

    def is_of_this_call(path: Path) -> bool:
        return read_note(path)[:3] == note[:3] and is_resumable(path)

    if wanted is not True:
        if own := choose(directory, is_of_this_call):
            say_once(f"resuming from {own}, which an earlier attempt of this job has saved")
            return own
        if not wanted:
            return wanted
        if os.path.realpath(wanted) not in torn and _should_resume_named(wanted):
            return wanted
    if last := choose(directory, is_resumable):
        return last
    if weights := choose(directory, is_whole):
        raise RuntimeError(
            f"{weights} has only weights (save_only_model), so a resume would reset the optimizer "
            "and the schedule; load the weights yourself, or move the checkpoints away"
        )
    say_once(f"{directory} has no whole checkpoint, so training starts afresh")
    return None


def save_whole(trainer: Any, trial: Any, save: Callable[[], None], note: Note) -> None:
    """Save under `.saving/`, and push and rotate only afterwards.

    Trainer would do both while other ranks still write.
    """
    directory, state = Path(trainer._get_output_dir(trial=trial)), trainer.state
    target, best = directory / f"{PREFIX}-{state.global_step}", state.best_model_checkpoint
    rotations: list[dict[str, Any]] = []
    siblings.claim(directory)
    with staging(target, files.publish) as staged:
        staged.mkdir(exist_ok=True)
        with replaced(
            trainer,
            _get_output_dir=lambda trial: str(staged.parent),
            _push_from_checkpoint=lambda _: None,
            _rotate_checkpoints=lambda **options: rotations.append(options),
        ):
            save()
        if ranks.is_first() and not note.extra:
            best = _best_checkpoint(state, staged, target)
        state.best_model_checkpoint = ranks.gather(best)[0]
        if trainer.args.should_save:
            state.save_to_json(str(staged / STATE))
            (staged / NOTE).write_text(json.dumps(note._asdict()))
    if trainer.args.push_to_hub and not note.spare:
        hide_from_hub(trainer.args)
        trainer._push_from_checkpoint(str(target))
    if trainer.args.should_save and _has_training_state(target):
        drop_spares(directory, note, state.global_step)
    if trainer.args.should_save and not note.spare:
        _rotate(trainer, target, *rotations[:1])


def clear_stages(directory: Path) -> None:
    """Delete what earlier attempts were saving, so that none of it can still be published."""
    files.clear_stage(directory)
    files.discard(files.rescue_stage(directory))


def is_anothers(path: Path, note: Note) -> bool:
    return path.exists() and read_note(path)[:2] != note[:2]


def drop_spares(directory: Path, note: Note, before: float = math.inf) -> None:
    """Delete a training's spare checkpoints before a step."""
    for path, step in checkpoints.numbered(directory, PREFIX):
        if step < before and read_note(path).spare and not is_anothers(path, note):
            files.discard(path)


def hide_from_hub(args: Any) -> None:
    """Prefix the incomplete checkpoints with an underscore, so that Trainer does not push them."""
    if not args.should_save:
        return
    for path in Path(args.output_dir).glob(f"incomplete*-{PREFIX}-*"):
        hidden = path
        while os.path.lexists(hidden):
            hidden = hidden.with_name(f"_{hidden.name}")
        with suppress(FileNotFoundError):
            path.rename(hidden)


def _forget_what_was_told(directory: Path) -> None:
    for path, _ in checkpoints.numbered(directory, PREFIX):
        if (note := read_note(path)).told and note.job == attempt.job_id():
            (path / NOTE).write_text(json.dumps(note._replace(told="")._asdict()))


def _set_torn_aside(args: Any) -> list[str]:
    """Rename all that is newer than the last whole checkpoint, and return the paths it had."""
    torn: list[Path] = []
    if args.should_save:
        paths = (each.path for each in checkpoints.numbered(Path(args.output_dir), PREFIX))
        torn = list(takewhile(lambda path: not is_whole(path), paths))
    names = {name for each in ranks.gather([path.name for path in torn]) for name in each}
    for path in torn:
        with suppress(FileNotFoundError):
            files.set_aside(path)
    if args.should_save:
        clear_stages(Path(args.output_dir))
    if args.push_to_hub:
        hide_from_hub(args)
    ranks.wait_for_all()
    return [os.path.realpath(Path(args.output_dir, name)) for name in names]


def _should_resume_named(wanted: Any) -> bool:
    """Tell whether to resume the checkpoint that the script names.

    The answer is no only for a checkpoint that this job saved with weights alone.
    """
    files.refresh(path := Path(wanted))
    present = ranks.gather((path / STATE).exists())
    if any(present) and not all(present):
        raise RuntimeError(
            f"rank {present.index(True)} sees {wanted} and rank {present.index(False)} does not; "
            "keep checkpoints on a file system that all nodes share"
        )
    resumes = True
    if ranks.is_first() and all(present) and not _has_training_state(path):
        resumes = read_note(path).job != attempt.job_id()
        then = "the optimizer and the schedule start afresh" if resumes else "it is passed over"
        channel.say(f"{wanted} has only weights (save_only_model), so {then}")
    return ranks.gather(resumes)[0]


def _best_checkpoint(state: Any, staged: Path, target: Path) -> str | None:
    """Return the best checkpoint as Trainer would name it, had it saved in place with no stop."""
    if state.best_model_checkpoint == str(staged):
        return str(target)
    best = target.with_name(f"{PREFIX}-{getattr(state, 'best_global_step', None)}")
    return str(best) if best.exists() and not read_note(best).extra else state.best_model_checkpoint


def _rotate(trainer: Any, newest: Path, options: dict[str, Any] | None = None) -> None:
    """Apply `save_total_limit`, but keep the last full checkpoint while newer ones are not.

    Trainer may take another training's higher step for newer than the save that was just made.
    """
    directory, best = newest.parent, trainer.state.best_model_checkpoint
    paths = [each.path for each in checkpoints.numbered(directory, PREFIX)]
    full = (str(path) for path in (newest, *paths) if _has_training_state(path))
    kept = next(full, None) if trainer.args.save_only_model else None

    def in_order(sort: Any, *args: Any, **kwargs: Any) -> list[str]:
        found = [path for path in sort(*args, **kwargs) if path != kept]
        found = [path for path in found if not read_note(path).spare]
        return sorted(found, key=lambda path: (path == str(newest), path == best))

    old = hasattr(trainer, "_sorted_checkpoints")  # transformers 4
    sorter = (trainer, "_sorted_checkpoints") if old else (trainer_utils, "sort_checkpoints")
    with wrapped(*sorter, in_order):
        if old:
            trainer._rotate_checkpoints(**{**(options or {}), "output_dir": str(directory)})
        else:
            limit = trainer.args.save_total_limit
            trainer_utils.rotate_checkpoints(str(directory), limit, best, use_mtime=True)


def is_resumable(path: Path) -> bool:
    return _has_training_state(path) and is_whole(path)


def _has_training_state(path: Path) -> bool:
    return any(name.startswith(TRAINING_STATE) for name in os.listdir(path))


def is_whole(path: Path) -> bool:
    try:
        json.loads((path / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    kinds = (".bin", ".pt", ".pth", ".safetensors")
    torn = any(files.is_torn(each) for each in path.iterdir() if each.suffix in kinds)
    return not torn and not (path / "checkpoint-is-incomplete.txt").exists()


def say_once(message: str) -> None:
    if ranks.is_first():
        channel.say(message)
