"""The second half of a pass: bring the scheduler's queue into line with the record."""
