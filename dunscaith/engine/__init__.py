"""One pass: observe, classify, decide, record, act.

The supervisor, a follow-up job, cron and `wait` all call `reconcile`. It asks the `queue` once, and
then calls `advance` for each job, which reads as the table of contents of the other files.
"""
