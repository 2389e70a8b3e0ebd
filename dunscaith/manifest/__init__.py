"""The second file format, lowered onto the job that a job file describes."""
