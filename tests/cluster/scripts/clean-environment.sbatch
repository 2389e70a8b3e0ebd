#!/bin/bash
#SBATCH --nodes=2 --gpus-per-task=1 --ntasks=4
#SBATCH --export=FROM_LOGIN,CHOSEN=by-the-header
#SBATCH --open-mode=append

export LD_LIBRARY_PATH=/no/such/modules PYTHONHOME=/no/such/python
./show script
srun ./show default
srun --export=ALL ./show all
