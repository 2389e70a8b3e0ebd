"""Hugging Face's Trainer in place of trainer.py, with the same pace and the same `steps`.

Under dunscaith it has SaveOnStop. Under the others it has Trainer's own `enable_jit_checkpoint`,
passes over a checkpoint that this left incomplete, and exits 75 if stopped, so that they retry.
"""

import os
import sys
import time
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).resolve().parent
UNDER_DUNSCAITH = "DISPATCH_JOB_ID" in os.environ


class Model(torch.nn.Linear):
    def forward(self, numbers):
        time.sleep(0.5)
        return {"loss": super().forward(numbers).square().mean()}


class Journal(transformers.TrainerCallback):
    def __init__(self, first):
        self.first = first

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"step {state.global_step}", flush=True)
            with open(HERE / "steps", "a") as steps:
                steps.write(f"{self.first} {state.global_step} {time.time()}\n")


def last_whole_step():
    saved = (path.parent for path in HERE.glob("saves/checkpoint-*/trainer_state.json"))
    whole = (path for path in saved if not (path / "checkpoint-is-incomplete.txt").exists())
    return max((int(path.name.split("-")[1]) for path in whole), default=0)


def save(model, step):
    """submitit calls this on rank 0 alone, where Trainer's save waits for ever for the others."""


class Trainer:
    model = step = None

    def __call__(self):
        """Returns whether training is complete."""
        first = last_whole_step()
        callbacks = [Journal(first)]
        if UNDER_DUNSCAITH:
            from dunscaith.callbacks.transformers import SaveOnStop

            callbacks.append(SaveOnStop())
        arguments = transformers.TrainingArguments(
            str(HERE / "saves"),
            max_steps=first + 5 if first else 10**6,
            save_steps=10,
            enable_jit_checkpoint=not UNDER_DUNSCAITH,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"numbers": numbers} for numbers in torch.randn(4096, 16)]
        trainer = transformers.Trainer(
            Model(16, 1), arguments, train_dataset=data, callbacks=callbacks
        )
        trainer.train(str(HERE / f"saves/checkpoint-{first}") if first else None)
        if complete := trainer.state.global_step >= arguments.max_steps:
            (HERE / "finished").touch()
        trainer.accelerator.end_training()
        return complete


if __name__ == "__main__":
    sys.exit(0 if Trainer()() else 75)
