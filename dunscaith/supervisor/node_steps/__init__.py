"""The job steps that run one process on each node, beside the tasks.

- `starter` starts every such step, including that of a successor (`supervisor.takeover`).
- `preparation` runs prepareJob, prepareNode and cleanUpNode.
- `preload` starts the standbys that make a restart warm.
- `roll_call` checks that a spare node answers before a restart uses it.
"""
