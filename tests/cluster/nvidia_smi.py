"""Stands for nvidia-smi on a node with two GPUs. No test has run the real one.

GPU N of a node works while the file `gpus/NODE.N` in the home holds its percent and its mebibytes.
"""

import os
import sys
from pathlib import Path

query, layout = sys.argv[1:]
assert layout == "--format=csv,noheader,nounits"
node = os.environ["SLURMD_NODENAME"]
for index in range(2):
    path = Path(__file__).with_name("gpus") / f"{node}.{index}"
    percent, used = (path.read_text().split() if path.exists() else None) or (0, 4)
    figures = {"index": index, "uuid": f"GPU-{node}-{index}", "utilization.gpu": percent}
    figures |= {"memory.used": used, "memory.total": 81559}
    print(", ".join(str(figures[name]) for name in query.removeprefix("--query-gpu=").split(",")))
