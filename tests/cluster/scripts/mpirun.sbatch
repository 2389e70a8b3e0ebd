#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2

python=$(dirname "$(command -v mpirun)")/python
mpirun "$python" -c 'from mpi4py.MPI import COMM_WORLD as w; import os
os.write(1, f"{w.rank} {w.size} {w.allreduce(w.rank + 1)}\n".encode())'
