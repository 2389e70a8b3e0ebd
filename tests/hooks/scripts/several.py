"""Trains once for each of the plan's `trainings`, and notes the weights that each ends with."""

import json
import os
import random
import signal
import time
from pathlib import Path

import torch
from plan import PLAN, reach
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        if not self.training:  # each evaluation is worse than the one before
            return {"loss": torch.tensor(float(trainer.state.global_step))}
        if trainer.state.global_step + 1 == PLAN.get("slow"):
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.05)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(4)
        reach(f"step {100 * number + trainer.state.global_step + 1}")
        return {"loss": (self.layer(x) - labels).square().mean()}


class Own(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class OwnWay(TrainerCallback):
    """Saves and stops at its own signal, or by its own clock."""

    is_asked = False

    def on_step_end(self, args, state, control, **_):
        if state.global_step == PLAN.get("clock"):
            Path(os.environ["DISPATCH_STOP_FILE"]).touch()
            self.is_asked = True
        if self.is_asked:
            control.should_save = control.should_training_stop = True


own_way, ends = OwnWay(), {}
if PLAN.get("handler"):
    signal.signal(signal.SIGTERM, lambda *_: setattr(own_way, "is_asked", True))
for number, training in enumerate(PLAN.get("trainings", [{}])):
    if number in PLAN.get("skip", ()):
        continue
    number = training.get("number", number)
    set_seed(training.get("seed", 0))
    rows = torch.arange(40.0).reshape(10, 4) / 40 + training.get("fold", 0)
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    options |= {"disable_tqdm": True, "report_to": [], "output_dir": "out"}
    data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in rows]
    if PLAN.get("shuffles"):
        random.Random().shuffle(data)
    trainer = Trainer(
        Model(),
        TrainingArguments(**options | training.get("options", {})),
        train_dataset=Own(data) if training.get("own") else data,
        eval_dataset=data,
        callbacks=[own_way],
    )
    try:
        trainer.train()
    finally:
        reach("finally")
    ends[number] = [each.tolist() for each in trainer.model.parameters()]
reach("final")
Path("weights-0").write_text(json.dumps(ends))
