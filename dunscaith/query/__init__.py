"""The commands that only read, as squeue and sacct do, one to a file."""
