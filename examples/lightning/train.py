"""A stock LightningCLI program, with a tiny model and made-up data. Start it with torchrun.

It has nothing of dunscaith, and does not resume by itself.
"""

import time

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader


class Adder(lightning.LightningModule):
    def __init__(self, step_seconds: float = 0.5):
        super().__init__()
        self.layer, self.step_seconds = nn.Linear(16, 1), step_seconds

    def training_step(self, numbers):
        time.sleep(self.step_seconds)
        loss = nn.functional.mse_loss(self.layer(numbers), numbers.sum(dim=1, keepdim=True))
        self.print(f"step {self.global_step + 1} loss {loss:.4f}", flush=True)
        return loss

    def train_dataloader(self):
        return DataLoader(torch.randn(256, 16), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


LightningCLI(Adder, seed_everything_default=0, trainer_defaults={"enable_progress_bar": False})
