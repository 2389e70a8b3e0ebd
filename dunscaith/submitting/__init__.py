"""Takes a job from its file to a record and into the queue, as sbatch does.

Read `plan`, `create` and `enqueue`, in that order. The package is not called `submit`, since that
is the API's function.
"""
