# One job file for all eight faults.
command: [torchrun, trainer.py]
nodes: 2
timeLimit: 30m
recovery:
  rules:
    - on: [non-zero-exit, out-of-memory, node-lost]
      action: restart
      budget: 20
    - on: [preempted, time-limit]
      action: resubmit
      budget: 20
extensions:
  - namespace: slurm
    partition: batch
    memory: 2G
  - namespace: resilience
    grace: 30s
    spareNodes: 1
