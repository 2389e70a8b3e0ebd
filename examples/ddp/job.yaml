# Four workers on two nodes. Submit it from this directory: dunscaith submit job.yaml
name: ddp-example
command: [torchrun, train.py]
env:
  OMP_NUM_THREADS: "1"
nodes: 2
procsPerNode: 2
timeLimit: 15m
# Without this, train.py saves in checkpoints/ beside itself.
# checkpoint: /shared/checkpoints/ddp-example
recovery:
  rules:
    - on: [preempted, node-lost]
      action: resubmit
      budget: 3
