"""The shim: the process between the scheduler and one task's command.

It starts once for each task from a shared file system, so it travels as one zip file, imports only
a little of the standard library, and imports all of that at its start. `main` ties the parts
together: the `heartbeat` takes the supervisor's orders, the `task` follows them, and the `program`
is the processes that it runs.
"""
