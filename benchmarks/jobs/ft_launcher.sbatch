#!/bin/bash
# ft_launcher restarts the workers in place. The rest is as in by_hand.sbatch.
#SBATCH --nodes=2 --ntasks-per-node=1 --mem=2G
#SBATCH --requeue --open-mode=append --signal=B:USR1@30

out_of_time() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap out_of_time USR1

first=$(scontrol show hostnames | head -n 1)
# Its sockets are named by process id, and the test cluster's hosts share /tmp.
srun bash -c 'TMPDIR=$(mktemp -d) exec ft_launcher "$@"' - --nnodes=2 --nproc-per-node=1 --max-restarts=20 \
  --rdzv-backend=c10d --rdzv-endpoint="$first:29500" \
  --ft-rank-heartbeat-timeout=30 peer_trainer.py &
wait $!
