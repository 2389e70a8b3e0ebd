#!/bin/bash
#SBATCH --nodes=2

srun "$1/programs/bin/apptainer" --silent exec "$1/image" sh -c 'echo "rank $SLURM_PROCID"'
