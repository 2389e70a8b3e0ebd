"""A stock Lightning script, with a tiny model and made-up data. Start it with torchrun.

SaveOnStop is all that it has of dunscaith.
"""

import argparse
import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from dunscaith.callbacks.lightning import SaveOnStop

parser = argparse.ArgumentParser(description="Teach a tiny model to add.")
parser.add_argument("--output", default=os.environ.get("DISPATCH_CHECKPOINT", "checkpoints"))
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--step-seconds", type=float, default=0.5, help="time to idle in a step")
options = parser.parse_args()


class Adder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 1)

    def training_step(self, numbers):
        time.sleep(options.step_seconds)
        loss = nn.functional.mse_loss(self.layer(numbers), numbers.sum(dim=1, keepdim=True))
        self.print(f"step {self.global_step + 1} loss {loss:.4f}", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


lightning.seed_everything(0)
devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
trainer = lightning.Trainer(
    devices=devices,
    num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices,
    max_steps=options.steps,
    logger=False,
    enable_progress_bar=False,
    callbacks=[
        ModelCheckpoint(options.output, every_n_train_steps=50, save_last=True),
        SaveOnStop(),
    ],
)
trainer.fit(Adder(), DataLoader(torch.randn(256, 16), batch_size=8), ckpt_path="last")
trainer.save_checkpoint(os.path.join(options.output, "final.ckpt"))
