"""Like squeue and sacct: the commands that only read, one to a file."""
