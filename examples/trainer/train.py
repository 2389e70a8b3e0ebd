"""A stock Hugging Face Trainer script, with a tiny GPT-2 and made-up text. Start it with torchrun.

It has nothing of dunscaith, and does not resume by itself.
"""

import argparse
import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description="Teach a tiny GPT-2 to count.")
parser.add_argument("--output", default="checkpoints")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--step-seconds", type=float, default=0.5, help="time to idle in a step")
options = parser.parse_args()

set_seed(0)
shape = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
model.register_forward_hook(lambda *_: time.sleep(options.step_seconds))
texts = [torch.arange(start, start + 16) % 64 for start in range(128)]

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        save_steps=50,
        save_total_limit=2,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
)
trainer.train()
trainer.save_model(os.path.join(options.output, "final"))
trainer.accelerator.end_training()
