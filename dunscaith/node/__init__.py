"""The shim, which srun starts on every node in place of the user's command.

Thousands may start at once from a shared file system, so the package travels as one zip file,
imports only a little of the standard library, and imports all of that at its start. `main` reads
the config, and becomes one of these processes.

The shim of one task, which is the usual case:
    heartbeat        the main thread: talks to the supervisor, and kills the task if its lease ends
    task             a second thread: prepares, runs, stops and reports, as the supervisor orders
    program          starts the command and logs its output; `machine` has the clock and sockets
    failure          reads why a command failed; `redirections` finds the files that it wrote to
    errors           sorts an error's text: the node's fault, a victim's, or the program's own
    hooks            puts the hooks on PYTHONPATH, and reads the steps that they count
    rank             one process that trains: whether it moves, and whether it has saved
    usage            measures the task's processor time and memory; `gpus` samples its GPUs
    warm_start       hands the command to an interpreter that has done its imports already
  and, to deliver the stop signal:
    signal_handlers  what one process would do with the signal: save, serve or die
    signal_targets   which processes get it: the trainers, and not the shells around them
    stop_sequence    when each kind of process may get it, as agreed with the other nodes
    stopping         sends it, and waits for the saves

The script and the monitors of a batch job, which `batch` describes.

The step that runs prepareJob, prepareNode or cleanUpNode:
    preparation      runs the lines, and tells the supervisor how they ended
    node_sharing     keeps one job's clean-up from deleting what another job on the node uses
    shell_paths      works out which files shell lines touch

The step that preloads modules for the next attempt:
    standby          starts `runtime/waiting.py`, and answers the next attempt's shim

The command that `dunscaith exec` runs beside a task, which is `main.exec_in_task`.

These serve several of them:
    command          builds the argv and the environment, with `launchers` and `shell`
    container        shares one Pyxis container among a node's tasks
    processes        reads /proc, and sends signals
    protocol         the config, datagrams and file names, which the supervisor imports too
"""
