import os

import torch
from plan import PLAN, note_handlers, reach
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from dunscaith.callbacks.transformers import SaveOnStop


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def forward(self, x, labels):
        step = trainer.state.global_step
        reach(f"step {step + 1}" if self.training else f"evaluation {step}")
        return {"loss": (self.layers(x) - labels).square().mean()}


class Watched(Trainer):
    def _save_rng_state(self, output_dir):
        reach(f"save {self.state.global_step}")
        super()._save_rng_state(output_dir)


os.makedirs("out", exist_ok=True)
resume = PLAN.get("resume", get_last_checkpoint("out"))
set_seed(0)
data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(20, 4)]
options = {"max_steps": 8, "save_steps": 3, "per_device_train_batch_size": 2, "use_cpu": True}
options |= {"per_device_eval_batch_size": 2, "disable_tqdm": True, "report_to": []}
trainer = Watched(
    Model(),
    TrainingArguments("out", **options | PLAN.get("options", {})),
    train_dataset=data,
    eval_dataset=data,
    callbacks=[SaveOnStop(), *[EarlyStoppingCallback(1, 100)] * PLAN.get("early", 0)],
)
reach("start")
trainer.train(resume_from_checkpoint=resume)
if PLAN.get("twice"):
    reach("again")
    trainer.train()
reach("final")
note_handlers()
if trainer.is_world_process_zero():
    torch.save(trainer.model.state_dict(), "final.pt")
trainer.accelerator.end_training()
