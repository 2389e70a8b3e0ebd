#!/bin/sh
#SBATCH --nodes=2
#SBATCH --input=show

read -r first_line
echo "$first_line"
for argument; do echo "$argument"; done
srun ./show step </dev/null
