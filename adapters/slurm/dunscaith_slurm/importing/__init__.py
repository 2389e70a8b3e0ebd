"""Translates the plainest sbatch scripts into job files, and refuses any other.

A script is *plain* if it only sets up the environment, and then runs a known launcher once on each
node. Everything here is a list of what is allowed, so an unknown line is never guessed at.

- `job` checks the allocation and the launcher, and assembles the keys.
- `lines` reads the lines of shell.
"""
