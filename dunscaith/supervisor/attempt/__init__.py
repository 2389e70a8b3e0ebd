"""One attempt, from the srun that starts its tasks to the report of their end."""
