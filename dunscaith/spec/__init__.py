"""What a job is: strict reading, durations, the models and the settings."""
