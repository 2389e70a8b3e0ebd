#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks=2
#SBATCH --gpus-per-task=2
#SBATCH --cpus-per-task=2
#SBATCH --mem=2G

export OMP_NUM_THREADS=1
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
launcher="torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 --master_addr $head"
srun bash -c "$launcher --node_rank \$SLURM_NODEID --no-python ./show worker" 2>/dev/null
