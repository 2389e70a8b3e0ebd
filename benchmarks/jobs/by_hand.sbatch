#!/bin/bash
# What an experienced user writes: a trap for the time limit, and a loop for crashes.
#SBATCH --nodes=2 --ntasks-per-node=1 --mem=2G
#SBATCH --requeue --open-mode=append --signal=B:USR1@30

out_of_time() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap out_of_time USR1

for try in {1..21}; do
  bash torchrun.sh "$try" &
  wait $! && exit
done
exit 1
