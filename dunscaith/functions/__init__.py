"""Runs Python functions as jobs, for `dunscaith.Executor` and the Hydra launcher.

In the program that submits:
    executor.py    the Executor, which turns calls into a job or a sweep
    template.py    the Executor's keys, which become a job for each call
    future.py      the future of one job
    watch.py       brings the futures of one job or sweep up to date with its record
    poller.py      the thread that does so for a root, with one query of the queue for all
    cancelling.py  cancels the calls that have not started

In the job:
    __main__.py    the job's command, which queued jobs call by name
    worker.py      makes the call

In both:
    archive.py     the function and its arguments, as the record keeps them
    outcome.py     the value or the exception, as the record keeps it
    pickling.py    pickles what `__main__` defines
"""
