"""Pure functions: evidence to cause, history to decision, capabilities to grades.

Read `classify`, `table` and `decide`, in that order, to know what happens to any job.
"""
