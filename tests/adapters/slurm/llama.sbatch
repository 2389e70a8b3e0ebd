#!/bin/bash
#SBATCH --job-name=llama.01ARZ3NDEKTSV4RRFFQ69G5FAV-2
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --time=2160
#SBATCH --partition=gpu
#SBATCH --no-requeue
#SBATCH --chdir=/
#SBATCH --output=/records/batch.log
#SBATCH --open-mode=append

echo "=== Slurm job $SLURM_JOB_ID, restart ${SLURM_RESTART_COUNT:-0}"

# dunscaith runs this once for each attempt, and watches each task.
launch=(srun --nodes=4 --ntasks=4 --ntasks-per-node=1 --distribution=block --cpu-bind=none --overlap --mem=0 --kill-on-bad-exit=1 --wait=0 --export=ALL -- torchrun --nproc-per-node=8 train.py 'two words')

shopt -s execfail
exec /venv/bin/python -m dunscaith.runtime supervise < <(printf '%s\0' "${#launch[@]}" "${launch[@]}")
echo 'launch-failed: dunscaith'"'"'s Python cannot be run here: /venv/bin/python' >&2
exit 127
