# This runs as it is. Put your own command in, and take the # off what you need.

# The program and its arguments. No shell expands them. To train: [torchrun, train.py]
command: [sh, -c, 'echo "hello from rank $RANK of $WORLD_SIZE on $(hostname)"']
nodes: 1
# gpusPerNode: 8
timeLimit: 10m
# env:
#   WANDB_MODE: offline

# A program without Trainer or Lightning finds this in $DISPATCH_CHECKPOINT, and resumes from it.
# checkpoint: /shared/checkpoints/my-run

# What to do when an attempt ends. A cause with no rule fails the job.
recovery:
  rules:
    - on: [non-zero-exit]
      action: restart
      budget: 2
    # A command that catches SIGTERM gets it ahead of the limit, to save and exit.
    - on: [time-limit]
      action: resubmit
      budget: 3
    # - on: [preempted, node-lost]
    #   action: resubmit
    #   budget: 5

# extensions:
#   - namespace: slurm
#     partition: gpu
#     account: my-project
#     memory: 64G
#   - namespace: launch
#     setup: [module load cuda]
#     logDir: logs      # keep every attempt's logs here
#   - namespace: resilience
#     grace: 5m         # time to save; by default a quarter of the limit, up to 10m
#     spareNodes: 1     # an extra node, with which `restart` can follow node-lost
