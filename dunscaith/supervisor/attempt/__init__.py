"""One attempt, from the srun that starts its tasks to the report of their end.

- `step` is the main loop. It starts the tasks, waits for their end and returns the report.
- `srun` writes the shims' files, starts srun, and retries a start that was refused.
- `heartbeat` exchanges datagrams with the shims: their state comes in, and an order goes out.
- `steering` decides on that order: run, stop, dump the stacks or kill. It is also what decides that
  a node is lost, or that the tasks have stalled.
- `pace` tells `steering` when training hangs, and `rescues` has the survivors save before a kill.
- `time_warning` tells `steering` when the time limit is near enough to stop the tasks.
- `script_signals` sends a batch job's script the signals that it would get under sbatch.
- `stop_sequence` decides which programs get the stop signal first.

The main loop must always answer the heartbeat, so whatever can block runs in a thread:

- `poller` queries the scheduler and reads the record.
- `usage` records what the shims have measured, and tells people of idle GPUs.
- `readiness` probes the job's server, if it has one.
"""
