"""A stock Trainer with a tiny GPT-2, dropout and evaluations, which PLAN can get into trouble."""

import errno
import json
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import torch
from plan import PLAN, RANK, reach
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


class Journal(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        Path(f"first-{RANK}").write_text(str(state.global_step))

    def on_step_begin(self, args, state, control, **_):
        reach(f"step {state.global_step + 1}")
        rank, step, delay = PLAN.get("kill", (None, None, None))
        if (rank, step) == (RANK, state.global_step):
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def on_optimizer_step(self, args, state, control, **_):
        reach(f"update {state.global_step + 1}")

    def on_step_end(self, args, state, control, **_):
        with open(f"ends-{RANK}", "a") as ends:
            print(state.global_step, file=ends)
        if state.global_step == PLAN.get("poisoned"):
            model.lm_head.weight.data[-1, -1] = float("nan")
        control.should_training_stop |= state.global_step == PLAN.get("last")
        reach(f"end {state.global_step}")

    def on_prediction_step(self, args, state, control, **_):
        if PLAN.get("averaged"):
            for each in model.parameters():
                each.data.mul_(0.5)
        reach(f"evaluation {state.global_step}")


class Average(TrainerCallback):
    """Keeps an average of the weights in each checkpoint, and needs it to resume."""

    def on_train_begin(self, args, state, control, **_):
        first = torch.zeros(16)
        self.value = torch.load(self.path(args, state)) if state.global_step else first

    def on_step_end(self, args, state, control, **_):
        reach(f"average {state.global_step}")
        self.value.lerp_(model.lm_head.weight[0].detach(), 0.1)

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero or PLAN["average"] == "per rank":
            torch.save(self.value, self.path(args, state))

    def path(self, args, state):
        name = f"average-{args.process_index}" if PLAN["average"] == "per rank" else "average"
        return f"{args.output_dir}/checkpoint-{state.global_step}/{name}.pt"


class Watched(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        reach(f"save {self.state.global_step}")
        if len(list(Path("out").glob("checkpoint-*"))) >= PLAN.get("room", 99):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        super()._save_optimizer_and_scheduler(output_dir)


set_seed(0)
shape = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
if PLAN.get("batch_norm"):
    model.transformer.ln_f = torch.nn.BatchNorm1d(8)
if PLAN.get("lora"):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (40, 8))]
options = {"max_steps": 12, "save_steps": 5, "save_total_limit": 1, "use_cpu": True}
options |= {"eval_strategy": "steps", "eval_steps": 4, "logging_steps": 3, "learning_rate": 0.01}
options |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": []}
arguments = TrainingArguments("out", **options | PLAN.get("options", {}))
trainer = Watched(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Journal])
# Each rank has its own dropout.
torch.manual_seed(RANK)
if "average" in PLAN:
    trainer.add_callback(average := Average())
if PLAN.get("array_metric"):
    trainer.compute_metrics = lambda found: {"mean": found.label_ids.mean(0)}
if PLAN.get("tries_again"):
    with suppress(RuntimeError):
        trainer.train()
    PLAN["at"], arguments.learning_rate = {}, 0.001
    reach("again")
    trainer = Watched(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Journal])
trainer.train(PLAN.get("tries_again") and get_last_checkpoint("out"))
reach("final")
state = {name: each.tolist() for name, each in model.state_dict().items()}
evaluations = [each for each in trainer.state.log_history if "eval_loss" in each]
state["average"] = "average" in PLAN and average.value.tolist()
state["evaluations"] = [(each["step"], each["eval_loss"]) for each in evaluations]
Path(f"weights-{RANK}").write_text(json.dumps(state))
trainer.accelerator.end_training()
