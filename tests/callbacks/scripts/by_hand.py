"""A loop that needs torch only if it has several ranks."""

import atexit
import os

from plan import OUT, PLAN, RANK, note_handlers, reach

from dunscaith.callbacks import last_checkpoint, mark_done, saving, should_stop
from dunscaith.hooks import attempt, checkpoints

# So that the machine's speed does not decide which steps are short.
attempt.SHORT_STEP = 10**6 if PLAN.get("short_steps") else 0
reach("start")
early = last_checkpoint(OUT) if PLAN.get("looks") == "before the ranks meet" else None
if "WORLD_SIZE" in os.environ:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
if PLAN.get("looks") == "on one rank first":
    checkpoints.RENDEZVOUS_TIMEOUT = 0.2
    if RANK == 0:
        last_checkpoint(OUT)
    dist.barrier()
elif PLAN.get("looks") == "elsewhere on one rank":
    checkpoints.RENDEZVOUS_TIMEOUT = 2
    if RANK == 0:
        last_checkpoint("pretrained")
else:
    checkpoints.RENDEZVOUS_TIMEOUT = 200
last = early if PLAN.get("looks") == "before the ranks meet" else last_checkpoint(OUT)
first = int((last.path / f"rank-{RANK}").read_text()) if last else 0
for step in range(first + 1, 9):
    reach(f"step {step}")
    stop = should_stop()
    if stop or step % 3 == 0:
        with saving(OUT, step) as directory, open(directory / f"rank-{RANK}", "w") as file:
            reach(f"save {step}")
            file.write(str(step))
    if stop:
        break
else:
    reach("final")
    note_handlers()
    mark_done()
