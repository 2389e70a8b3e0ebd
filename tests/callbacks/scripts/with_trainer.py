import os
import sys
from concurrent.futures import Future
from pathlib import Path

import torch
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from plan import OUT, PLAN, UNEDITED, note_handlers, note_weights, reach
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

if not UNEDITED:
    from dunscaith.callbacks.transformers import SaveOnStop


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def forward(self, x, labels):
        step = trainer.state.global_step
        reach(f"step {step + 1}" if self.training else f"evaluation {step}")
        loss = (self.layers(x) - labels).square().mean()
        # With `best_at`, the evaluations get worse on either side of that step.
        scored = not self.training and "best_at" in PLAN
        return {"loss": loss * 0 + abs(step - PLAN["best_at"]) if scored else loss}


class Watched(Trainer):
    def _save_rng_state(self, output_dir):
        reach(f"save {self.state.global_step}")
        super()._save_rng_state(output_dir)


class CallsTrainer(Watched):
    def train(self, *args, **kwargs):
        return super().train(*args, **kwargs)


class CallsItsLoop(Watched):
    def train(self, resume_from_checkpoint=None):
        self._hp_search_setup(None)
        if resume_from_checkpoint:
            self._load_from_checkpoint(resume_from_checkpoint)
        return self._inner_training_loop(self._train_batch_size, self.args, resume_from_checkpoint)


class CallsNothing(Watched):
    def train(self, resume_from_checkpoint=None):
        for self.state.global_step in range(8):
            self.model(**data[0])


def list_uploads(*_, folder_path, ignore_patterns=None, **__):
    """Stand in for the Hub, with its library's own filter."""
    paths = (path for path in Path(folder_path).rglob("*") if path.is_file())
    names = (str(path.relative_to(folder_path)) for path in paths)
    for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
        reach(f"upload {name}")
    (future := Future()).set_result(None)
    return future


if "deepspeed" in PLAN.get("options", {}):
    import deepspeed

    # Each rank would otherwise wait while one compiles it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Without a GPU, accelerate would take each rank for the only one.
    sys.modules["accelerate"].PartialState._prepare_backend = lambda *_: ("gloo", "MULTI_CPU")

os.makedirs(OUT, exist_ok=True)
resume = PLAN.get("resume", None if UNEDITED else get_last_checkpoint(OUT))
print("transformers", sys.modules["transformers"].__version__, flush=True)
set_seed(0)
data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(20, 4)]
options = {"max_steps": 8, "save_steps": 3, "per_device_train_batch_size": 2, "use_cpu": True}
options |= {"per_device_eval_batch_size": 2, "disable_tqdm": True, "report_to": []}
early = [EarlyStoppingCallback(PLAN["patience"])] if "patience" in PLAN else []
if PLAN.get("options", {}).get("push_to_hub"):
    HfApi.upload_folder = sys.modules["transformers.trainer"].upload_folder = list_uploads
    Watched.init_hf_repo = lambda self, **_: setattr(self, "push_in_progress", None)
trainer = globals()[PLAN.get("trainer", "Watched")](
    Model(),
    TrainingArguments(OUT, **options | PLAN.get("options", {})),
    train_dataset=data,
    eval_dataset=data,
    callbacks=early if UNEDITED else [SaveOnStop(), *early],
)
reach("start")
trainer.train(resume_from_checkpoint=resume)
if PLAN.get("twice"):
    reach("again")
    if PLAN["twice"] == "without the callback":
        trainer.remove_callback(SaveOnStop)
        PLAN["at"] = {"step 2": "SIGTERM"}
    trainer.train()
reach("final")
note_handlers()
note_weights(trainer.model)
trainer.accelerator.end_training()
