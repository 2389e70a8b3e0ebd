# Two workers on two nodes. Submit it from this directory: dunscaith submit job.yaml
name: trainer-example
command: [torchrun, train.py]
env:
  OMP_NUM_THREADS: "1"
nodes: 2
timeLimit: 15m
recovery:
  rules:
    - on: [preempted, node-lost, time-limit]
      action: resubmit
      budget: 3
