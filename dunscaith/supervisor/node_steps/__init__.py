"""The job steps that run on each node beside the tasks."""
