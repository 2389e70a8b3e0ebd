"""The first half of a pass: find out what has happened to a job, as an event to record."""
