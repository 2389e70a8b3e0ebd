#!/bin/bash
# The trainer under a bare srun. $1 keeps the ports of two tries apart.
master=$(scontrol show hostnames | head -n 1)
# shellcheck disable=SC2016  # each task expands it
exec srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' - \
  --nnodes=2 --master-addr="$master" --master-port=$((29500 + ${1:-0})) peer_trainer.py
