"""Adds up the ranks through a real framework: summing.py FRAMEWORK [CRASHING_ATTEMPT]

Each rank leaves what it found in `journal/ATTEMPT.RANK.sum`.
"""

import json
import os
import socket
import sys
from pathlib import Path

ATTEMPT = os.environ["DISPATCH_ATTEMPT"]


def with_accelerate():
    import torch
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    total = accelerator.reduce(torch.tensor(accelerator.process_index), "sum")
    return accelerator.process_index, accelerator.num_processes, int(total)


def with_deepspeed():
    import deepspeed
    import torch

    # Each rank would otherwise wait while one compiles it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    model, config = torch.nn.Linear(1, 1), {"train_micro_batch_size_per_gpu": 1}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.ones(1, 1)).sum())
    engine.step()
    torch.distributed.all_reduce(total := torch.tensor(engine.global_rank))
    return engine.global_rank, engine.world_size, int(total)


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.total = int(self.all_gather(torch.tensor(self.global_rank)).sum())
            return self.line(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    shape = {"num_nodes": 2, "devices": int(os.environ["DEVICES"])}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", max_steps=1, **shape, **quiet)
    assert type(trainer.strategy.cluster_environment).__name__ == "SLURMEnvironment"
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    return trainer.global_rank, trainer.world_size, model.total


def with_jax():
    import jax
    from jax.experimental.multihost_utils import process_allgather

    jax.distributed.initialize()
    os.environ["SEEN_BY_JAX"] = jax.config.read("jax_cuda_visible_devices")
    rank = jax.process_index()
    return rank, jax.process_count(), int(process_allgather(rank).sum())


def main(framework, crashing=None):
    rank, world, total = globals()[f"with_{framework}"]()
    found = {"world": world, "total": total, "node": socket.gethostname(), "env": dict(os.environ)}
    Path(f"journal/{ATTEMPT}.{rank}.sum").write_text(json.dumps(found))
    # A group that is left to the interpreter's exit can abort it from one of gloo's threads.
    if (group := sys.modules.get("torch.distributed")) and group.is_initialized():
        group.barrier()
        group.destroy_process_group()
    sys.exit(3 * (crashing == ATTEMPT))


if __name__ == "__main__":
    main(*(word for word in sys.argv[1:] if not word.startswith("--local_rank")))
