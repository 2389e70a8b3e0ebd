"""Like scontrol: the commands that change a job or a root, one to a file."""
