"""Like sbatch: from a job file to a record, and into the queue.

Read `plan`, `create` and `enqueue`, in that order. The name `submit` is the API's function.
"""
