"""What only a job with `launcher: batch` needs, which is any sbatch script that is submitted.

- `syntax` knows the options of sbatch and srun, and parses them.
- `reading` turns a script's #SBATCH lines into the keys of a job file.
- `directives` fits the options that have no key to the rest of the job, and passes them to sbatch.
- `start` works out the variables and the files that sbatch would have given the script.
"""
