#!/bin/bash
#SBATCH --job-name=array
#SBATCH --array=1-5:2%1
#SBATCH --output=%x-%A_%3a.out
#SBATCH --nodelist=n1

./show "task$SLURM_ARRAY_TASK_ID"
scontrol show job "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" | grep -o 'JobState=[A-Z]*'
