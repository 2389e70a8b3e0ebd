"""A loop of your own under accelerate, with a tiny model and made-up data. Start it with torchrun.

`should_stop` says when to save, `saving` and `last_checkpoint` make a kill in a save harmless, and
`mark_done` tells the last exit from the others.
"""

import argparse
import os
import time

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

from dunscaith.callbacks import last_checkpoint, mark_done, saving, should_stop

parser = argparse.ArgumentParser(description="Teach a tiny model to add.")
parser.add_argument("--output", default=os.environ.get("DISPATCH_CHECKPOINT", "checkpoints"))
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--step-seconds", type=float, default=0.5, help="time to idle in a step")
options = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0, device_specific=True)
model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
model, optimizer = accelerator.prepare(model, optimizer)

step = 0
if last := last_checkpoint(options.output):
    accelerator.load_state(last.path)
    step = last.step

stop = False
while step < options.steps and not stop:
    numbers = torch.randn(8, 16, device=accelerator.device)
    loss = nn.functional.mse_loss(model(numbers), numbers.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    time.sleep(options.step_seconds)
    step += 1
    accelerator.print(f"step {step} loss {loss:.4f}", flush=True)
    stop = should_stop()
    if stop or step % 50 == 0:
        with saving(options.output, step) as directory:
            accelerator.save_state(directory)

if step == options.steps:
    accelerator.save_model(model, os.path.join(options.output, "final"))
    mark_done()
accelerator.end_training()
