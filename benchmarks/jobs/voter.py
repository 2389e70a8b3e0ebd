"""Times should_stop() in steps of 100 ms that end in an all-reduce, as data-parallel ones do."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

from dunscaith.callbacks import should_stop

dist.init_process_group("gloo")
calls = []
for _ in range(300):
    time.sleep(0.1)
    dist.all_reduce(torch.zeros(16))
    began = time.perf_counter()
    should_stop()
    calls.append(time.perf_counter() - began)
Path(f"calls-{dist.get_rank()}.json").write_text(json.dumps(calls))
dist.destroy_process_group()
