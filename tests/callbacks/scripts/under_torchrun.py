"""Becomes torchrun, with two ranks of the plan's script."""

from plan import PLAN
from torch.distributed.run import main

meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
main([*meeting, "--nproc-per-node=2", "--shutdown-timeout=600", PLAN["script"]])
