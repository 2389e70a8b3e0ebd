#!/bin/bash
#SBATCH --nodes=2
set -e
train() { srun --quiet sh -c 'echo trying; exit 7'; }
for seed in 1 2; do
  train 2>/dev/null
done
echo "not reached"
