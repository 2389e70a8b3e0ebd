"""Exits right after a collective, whose thread in gloo runs only when nothing else can."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from plan import PLAN, RANK, UNEDITED, reach

from dunscaith.hooks import ranks

if UNEDITED:

    def collective():
        dist.all_reduce(torch.ones(1))
else:
    from dunscaith.callbacks import should_stop as collective

ranks.LONGEST_EXIT = 200  # on a busy machine such a thread has to wait long
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
dist.init_process_group("gloo")
if PLAN.get("keeps_group"):
    dist.kept = dist.group.WORLD  # as a model keeps it, so that its threads outlive its destruction
collective()
threads = sorted(Path("/proc/self/task").iterdir(), key=lambda each: int(each.name))
# PyTorch 2.7 gives them no name, and there they are the last two.
named = [each for each in threads if "gloo_runloop" in (each / "comm").read_text()]
for thread in named or threads[-2:]:
    os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    reach("slowed")
time.sleep(0.2 * (RANK == 0))
if PLAN["last"] == "gather":
    assert ranks.gather("x" * 300 * RANK) == ["", "x" * 300]
else:
    collective()
dist.destroy_process_group()
