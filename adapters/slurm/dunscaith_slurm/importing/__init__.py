"""Turns an sbatch script into a job file, and says what it could not carry over."""
