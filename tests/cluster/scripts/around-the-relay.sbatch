#!/bin/bash
#SBATCH --nodes=2

/usr/bin/srun ./show direct
printf '0 ./show first\n1 ./show second\n' >programs
srun --multi-prog programs
