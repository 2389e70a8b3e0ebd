"""A plain PyTorch loop on all its ranks, which saves after every tenth step, as nanoGPT would.

It resumes only with --resume. Its first attempt waits after step 26 for a file named `go`.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

if "MASTER_ADDR" in os.environ:
    dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
optimizer, first = torch.optim.AdamW(model.parameters()), 0
assert sys.argv.count("--own") == ("--own" in sys.argv[:2])
if "--resume" in sys.argv:
    state = torch.load("last.pt")
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]
for step in range(first + 1, 41):
    model(torch.ones(4)).backward()
    time.sleep(0.05)
    optimizer.step()
    if step % 10 == 0 and os.environ.get("RANK", "0") == "0":
        torch.save({"optimizer": optimizer.state_dict(), "step": step}, "last.pt")
    if dist.is_initialized():
        dist.barrier()
    if step == 26 and os.environ["DISPATCH_ATTEMPT"] == "1":
        while not os.path.exists("go"):
            time.sleep(0.1)
        raise RuntimeError("the loss is not a number")
if dist.is_initialized():
    dist.destroy_process_group()
