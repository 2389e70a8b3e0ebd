"""watched.py KIND: times the count and the vote in 300 data-parallel steps of 100 ms."""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

from dunscaith.hooks import attempt, loop, rescue, tally

STEPS = 300
calls = defaultdict(lambda: [0.0] * STEPS)
step = 0


def timed(function, what):
    def call(*args):
        began = time.perf_counter()
        result = function(*args)
        calls[what][step - 1] += time.perf_counter() - began
        return result

    return call


def forward(layer, numbers):
    global step
    step += 1
    time.sleep(0.1)
    return layer(numbers).square().mean()


def with_loop():
    from dunscaith.callbacks import should_stop

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for numbers in data[:STEPS]:
        forward(model, numbers).backward()
        optimizer.step()
        should_stop()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, numbers):
            return {"loss": forward(super().forward, numbers)}

    options = TrainingArguments("out", max_steps=STEPS, use_cpu=True, save_strategy="no")
    Trainer(Model(16, 1), options, train_dataset=[{"numbers": each} for each in data]).train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, numbers):
            return forward(self.layer, numbers)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Model()
    model.layer = torch.nn.Linear(16, 1)
    trainer = lightning.Trainer(num_nodes=2, max_steps=STEPS, logger=False)
    trainer.fit(model, torch.utils.data.DataLoader(data))


data, kind = torch.randn(4096, 16), sys.argv[1].lower()
hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
hooks.update({key: timed(each, "count") for key, each in hooks.items() if each is loop._after_step})
if kind != "loop":
    tally.Tally.step = timed(tally.Tally.step, "count")
attempt.Stops.agree_after_step = timed(attempt.Stops.agree_after_step, "vote")
for name in ("begin_update", "end_update"):
    setattr(rescue.Rescuer, name, timed(getattr(rescue.Rescuer, name), "vote"))
globals()[f"with_{kind}"]()
Path(f"calls-{os.environ['RANK']}.json").write_text(json.dumps(calls))
dist.destroy_process_group()
