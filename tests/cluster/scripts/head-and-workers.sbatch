#!/bin/bash
# Servers in the background, which are never stopped, and then a driver.
#SBATCH --nodes=3
#SBATCH --exclusive
#SBATCH --tasks-per-node=1

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
for node in "${nodes[@]}"; do
  srun --nodes=1 --ntasks=1 -w "$node" bash -c "./show $node; touch $node.up; sleep 600" 2>/dev/null &
done
for node in "${nodes[@]}"; do
  until [[ -e $node.up ]]; do sleep 0.1; done
done
./show driver "$@"
