#!/bin/bash
# A centre's template: stage the data, train with a task for each CPU pair, and tidy up.
#SBATCH -J stage
#SBATCH -N 2 --ntasks-per-node=2
#SBATCH -c 2   # half a node
#SBATCH --time=1:00:00
#SBATCH --mem-per-cpu=200M
#SBATCH --output=logs/%x-%j.out
#SBATCH --error=logs/%x-%j.err

echo "started with: $*"
echo "a warning" >&2
./show script "$@"
#SBATCH --nodes=3
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)-ib
dirname "$(scontrol show job "$SLURM_JOB_ID" | awk -F= '/Command=/{print $2}' | cut -d' ' -f1)"
options=(--cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 -u)
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 ./show stage
srun "${options[@]}" show train "$@" 2>/dev/null
echo "from the script" | srun -lN1 -n1 cat
echo tidied
