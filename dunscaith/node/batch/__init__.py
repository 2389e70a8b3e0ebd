"""The processes of a batch job, whose command is a script that runs once and starts its own steps.

An attempt has one shim more than it has nodes. Each is a `task.Task` with a heartbeat and a lease.

Task 0 is a child of the supervisor, so that the script runs where sbatch would run it:
    script     starts the script, and stops it without cutting a step's save short
    outcome    decides whether the script has failed, and which rank is to blame

The other tasks are one step, with a shim on each node:
    monitor    finds the tasks of the script's steps on its node, and signals or kills them

Two more processes stand between the script and its programs, both started by `runtime/relay.sh`:
    relay      is `srun` on the script's PATH, and puts `step_task` before the step's command
    step_task  is the parent of one task, which keeps its last lines and shields it from SIGTERM

`tasks` has the two kinds of task, `ssh` marks what is started through ssh, and `tee` copies output.
"""
