#!/usr/bin/env bash
# No srun: the program uses both GPUs by itself.
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task 3
#SBATCH --mem=1G
#SBATCH --mail-type=NONE

set -euo pipefail
trap 'echo "leaving with $?"' EXIT
./show train --mode train "$@"
./show test --mode test
