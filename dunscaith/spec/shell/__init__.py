"""Analyses the shell code in a job file without running it."""
