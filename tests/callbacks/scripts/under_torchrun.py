"""Becomes torchrun, with two ranks of the plan's script."""

from plan import PLAN
from torch.distributed.run import get_args_parser, main

meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# PyTorch 2.7, which the tests on Python 3.9 use, has no such flag.
has_flag = "--shutdown-timeout" in get_args_parser().format_help()
timeout = ["--shutdown-timeout=600"] if has_flag else []
main([*meeting, "--nproc-per-node=2", *timeout, PLAN["script"]])
