#!/usr/bin/env python3
#SBATCH --nodes=2

import os
import subprocess
import sys

subprocess.run(["srun", "./show", "step"], env={**os.environ, "SEED": sys.argv[1]}, check=True)
print("done")
