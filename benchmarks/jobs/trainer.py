"""Hugging Face's Trainer on two gloo workers, with nothing added for any launcher."""

import time

import probe
import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.layer = torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)

    def forward(self, numbers):
        probe.meet_faults()
        time.sleep(0.5)
        return {"loss": self.layer(self.dropout(numbers)).square().mean()}


def make_trainer(**options):
    torch.manual_seed(0)
    arguments = TrainingArguments(
        "saves", max_steps=10**6, save_steps=probe.SAVE_STEPS, use_cpu=True, **options
    )
    data = [{"numbers": numbers} for numbers in torch.randn(4096, 16)]
    return Trainer(Model(), arguments, train_dataset=data, callbacks=[probe.Journal()])


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    trainer.accelerator.end_training()
