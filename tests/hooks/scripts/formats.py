"""A loop of 12 steps that saves only weights, with safetensors or in shards, after every fourth."""

import safetensors.torch
import torch
import torch.distributed.checkpoint as shards
from plan import PLAN, reach

model = torch.nn.Linear(4, 1)
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), 0
state = {**model.state_dict(), "step": torch.tensor(0)}
if PLAN.get("loader") == "load_file":
    first = int(safetensors.torch.load_file("last")["step"])
elif PLAN.get("loader") == "safe_open":
    with safetensors.safe_open("last", framework="pt") as file:
        assert isinstance(file, safetensors.safe_open)
        first = int(file.get_tensor("step"))
elif PLAN.get("loader") == "shards":
    shards.load(state, checkpoint_id="last")
    first = int(state["step"])
for step in range(first + 1, 13):
    reach(f"step {step}")
    model(torch.ones(4)).backward()
    optimizer.step()
    state["step"] = torch.tensor(step)
    if step % 4 == 0 and PLAN["saver"] == "shards":
        shards.save(state, checkpoint_id="last")
    elif step % 4 == 0:
        safetensors.torch.save_file(state, "last")
