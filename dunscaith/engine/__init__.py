"""Submit and reconcile: observe, classify, decide, record, act.

`reconcile` is the one function that the supervisor, a follow-up job, cron and `wait` all call.
"""
