"""The commands that change a job or a record root, as scontrol does, one to a file."""
