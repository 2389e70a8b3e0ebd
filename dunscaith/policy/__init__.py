"""Pure functions that name an attempt's cause, decide what follows, and grade a job's rules.

Read `classify`, `table` and `decide`, in that order, to know what happens to any job.
"""
