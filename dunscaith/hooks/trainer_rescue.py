"""Writes a checkpoint of Hugging Face's Trainer from one rank, with no collective."""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from dunscaith.hooks import (
    attempt,
    files,
    randomness,
    rescue,
    settings,
    siblings,
    trainer_resume,
    trainer_saves,
    whole,
)
from dunscaith.hooks.rescue import Mark, NotWholeError
from dunscaith.hooks.trainer_additions import Additions, own_callbacks
from dunscaith.hooks.trainer_saves import NOTE, PREFIX, Note


class Details(NamedTuple):
    state: Any
    control: Any
    logged: int
    flos: float
    callbacks: dict[str, list[Any]]
    scheduler: dict[str, Any]


def rescuer_for(
    trainer: Any, stops: attempt.Stops, note: Note, additions: Additions
) -> TrainerRescuer | None:
    """Return a rescuer for a training that has just begun. Every rank must call this."""
    if not (found := settings.read()) or trainer.args.save_on_each_node:
        return None
    wrapped = trainer.model_wrapped
    model = rescue.model_to_rescue(wrapped, trainer.model, lambda: [trainer.optimizer])
    return TrainerRescuer(found, trainer, model, stops, note, additions) if model else None


class TrainerRescuer(rescue.Rescuer):
    def __init__(
        self,
        found: settings.Settings,
        trainer: Any,
        model: whole.Model,
        stops: attempt.Stops,
        note: Note,
        additions: Additions,
    ) -> None:
        self._trainer, self._note, self._additions = trainer, note, additions
        # A callback may update at the step's end what it saves, as an EMA does.
        updating = (
            getattr(each, "__self__", each) for each in own_callbacks(trainer, "on_step_end")
        )
        saving = [getattr(each, "__self__", each) for each in own_callbacks(trainer, "on_save")]
        self._awaits_callbacks = any(each in saving or hasattr(each, "state") for each in updating)
        self._ended = 0
        super().__init__(found, stops, model, Path(trainer.args.output_dir), self.step())

    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def is_updated(self) -> bool:
        has_ended = self._ended == self.step() or not self._awaits_callbacks
        return self.step() > self._marked and has_ended

    def end_step(self) -> None:
        self._ended = self.step()
        self.end_update()

    def details(self) -> Details:
        trainer = self._trainer
        return Details(
            state=copy.copy(trainer.state),
            control=copy.copy(trainer.control),
            logged=len(trainer.state.log_history),
            flos=trainer.current_flos * trainer.args.world_size,
            callbacks=trainer_resume.callback_states(trainer),
            scheduler=whole.copied(trainer.lr_scheduler.state_dict()),
        )

    def write(self, mark: Mark, stage: Path) -> Path:
        double, staged = self._double(mark, stage), stage / f"{PREFIX}-{mark.step}"
        staged.mkdir()
        double._save_checkpoint(double.model_wrapped, None)
        has_weights = any("model" in path.name for path in staged.iterdir())
        if not (has_weights and trainer_saves.is_resumable(staged)):
            raise NotWholeError("this kind of Trainer saves only on its first rank")
        states = mark.random_states()
        for rank, state in enumerate(states):
            name = f"rng_state_{rank}.pth" if len(states) > 1 else "rng_state.pth"
            sys.modules["torch"].save(_as_trainer_saves(state, len(states) > 1), staged / name)
        double.args.output_dir, double.state.is_world_process_zero = str(stage), True
        if lacking := self._additions.add_alone(staged, double.args, double.state, double.control):
            raise NotWholeError(f"one rank cannot stand in for a callback that adds {lacking[0]}")
        return staged

    def publish(self, mark: Mark, staged: Path) -> Path:
        target, control = self._directory / staged.name, mark.details.control
        if trainer_saves.is_anothers(target, self._note):
            raise NotWholeError(f"{target} is another training's")
        # The step's own save may be there, with weights alone.
        is_regular = target.exists() and not trainer_saves.read_note(target).spare
        if is_regular and trainer_saves.is_resumable(target):
            return target
        note = self._note._replace(extra=True, spare=not is_regular, end_epoch=True)
        note = note._replace(evaluate=control.should_evaluate, save=control.should_save)
        (staged / NOTE).write_text(json.dumps(note._asdict()))
        siblings.claim(self._directory)
        files.publish(staged, target)
        trainer_saves.drop_spares(self._directory, note, mark.step)
        return target

    def _double(self, mark: Mark, stage: Path) -> Any:
        """Return a copy of the trainer as it was after the step, which takes itself for rank 0."""
        trainer, details = self._trainer, mark.details
        double = copy.copy(trainer)
        for name in [name for name, value in vars(double).items() if hasattr(value, "dunscaith")]:
            delattr(double, name)
        args, state = copy.copy(trainer.args), copy.copy(details.state)
        vars(args).update(distributed_state=None, local_rank=-1, push_to_hub=False)
        vars(args).update(save_only_model=False, save_total_limit=None)
        # The step's loss is logged after the mark, and so is an evaluation that will be redone.
        history, logged = list(state.log_history), details.logged
        state.log_history = history[:logged] + [each for each in history[logged:] if "loss" in each]
        state.stateful_callbacks = whole.copied(state.stateful_callbacks) | {
            name: states if len(states) > 1 else states[0]
            for name, states in details.callbacks.items()
        }
        optimizer = mark.snapshot.optimizer_state(0, trainer.optimizer.state_dict())
        vars(double).update(
            args=args,
            state=state,
            control=details.control,
            current_flos=details.flos,
            optimizer=SimpleNamespace(state_dict=lambda: optimizer),
            lr_scheduler=SimpleNamespace(state_dict=lambda: details.scheduler),
            callback_handler=SimpleNamespace(callbacks=[]),
            _get_output_dir=lambda trial: str(stage),
            _save_rng_state=lambda _: None,
        )
        return double


def _as_trainer_saves(state: randomness.State, is_distributed: bool) -> dict[str, Any]:
    torch, numpy = sys.modules["torch"], sys.modules["numpy"]
    (name, keys, *rest), (cpu, *gpu) = state["numpy"], map(randomness.as_tensor, state["torch"])
    saved = {"python": state["python"], "numpy": (name, numpy.array(keys, "u4"), *rest), "cpu": cpu}
    if torch.cuda.is_available():
        own = gpu[0] if gpu else torch.cuda.get_rng_state()
        saved["cuda"] = [own] * torch.cuda.device_count() if is_distributed else own
    return saved
