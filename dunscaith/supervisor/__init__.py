"""The process that the batch script becomes, and the processes that act when that one is lost.

The supervisor, from its start to its exit:

- `main` picks the process to run from the verb of `python -m dunscaith.runtime`.
- `supervise` lasts as long as the allocation, and cleans up at its end.
- `attempts` is the loop: `claim` an attempt in the record, run it, and record how it ended.
- `attempt/` runs the tasks of one attempt, and `node_steps/` the job steps beside them.

A sweep's pack has a supervisor for each member that runs in it: see `pack/`.

What the supervisor writes for the shims:

- `task_config` says what to run and with which variables, and `image` how to enter the container.
- `node_code` is the copy of the shim itself.

What acts when the supervisor is lost:

- `takeover` starts a successor on another node of the same allocation.
- `sentinel` makes passes from any node of an allocation that has spares.
- `follow_up` is the follow-up job, which runs after the allocation has ended.

All of them use `batch_script` for the batch script's commands and log, and `machine` for signals,
sockets and child processes.
"""
