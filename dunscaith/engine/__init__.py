"""One pass over a job: observe, classify, decide, record and act.

Any process may make a pass: a supervisor, a follow-up job, cron, or a command such as `wait`. Each
calls `reconcile`, which reads the queue once (`queue_view`) and then calls `advance` for each job.
Start reading at `advance`. It has `observing/` find out what has happened, records that, and has
`queueing/` do what the record calls for. `delivery/` sends notifications and uploads last.
Slurm's own commands are run by its adapter, in `adapters/slurm/`.

The two `*_sender` modules are programs that `delivery/` starts by name, so they cannot move.
"""
