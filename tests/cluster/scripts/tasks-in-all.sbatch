#!/bin/bash -l
# Slurm works out the number of nodes, and each task is a run of its own.
#SBATCH -n6
#SBATCH --job-name="two words"
#SBATCH -o out.%N.%j.%%

./show script
srun -o task%t.out bash -c './show seed "$SLURM_PROCID"; echo "seed $SLURM_PROCID"'
if ! srun -n1 -N1 false 2>/dev/null; then echo "the optional step failed"; fi
