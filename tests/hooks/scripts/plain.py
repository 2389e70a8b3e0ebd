"""A PyTorch loop of 12 steps, which evaluates and saves after every fourth."""

import atexit
import os
import pickle
import shutil
import sys
import time

import torch
from plan import PLAN, reach

atexit.register(reach, "exit") if "exit" in PLAN["at"] else None
torch.manual_seed(0)
model, other = torch.nn.Linear(4, 1), torch.nn.Linear(3, 2)
optimizer = getattr(torch.optim, PLAN.get("optimizer", "AdamW"))(model.parameters(), lr=0.1)
second, first = torch.optim.SGD(other.parameters(), lr=0.1), 0
for _ in range(PLAN.get("dummy_steps", 0)):
    model(torch.ones(4)).backward()
    optimizer.step()
if PLAN.get("resume"):
    state = torch.load(shutil.copy(PLAN["resume"], "copy.pt"))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]
take_step = optimizer.step
if PLAN.get("compiled"):
    take_step = torch.compile(lambda: optimizer.step(), backend="eager")
save = pickle.loads(pickle.dumps(torch.save))
for step in range(first + 1, 13):
    reach(f"step {step}")
    other.eval()
    if step > PLAN.get("signal_in_save", 99):
        time.sleep(30)
    model(torch.ones(4)).backward()
    take_step()
    for _ in range(PLAN.get("other_steps", 0)):
        second.step()
    save({"features": torch.ones(7)}, "features.pt")
    if step % PLAN.get("every", 4) == 0:
        model.eval()
        reach(f"evaluation {step}")
        torch.compile(lambda: model.train(), backend="eager", fullgraph=True)() if PLAN.get(
            "compiled"
        ) else model.train()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if PLAN.get("signal_in_save") == step:
            state["x"] = type(
                "Signals", (), {"__reduce__": lambda _: os.kill(os.getpid(), 15) or (set, ())}
            )()
        if PLAN.get("renames"):
            save(state, draft := PLAN.get("draft", f"draft-{os.getpid()}"))
            reach(f"rename {step}")
            os.replace(draft, "last.pt")
        else:
            save(state, PLAN.get("name", "last.pt").format(step))
        if step == PLAN.get("best"):
            shutil.copy("last.pt", "best.pt")
        if step == PLAN.get("exits"):
            sys.exit(3)
reach("final")
