# One program as four tasks, in the style of MPI: dunscaith submit job.yaml
name: pi
command: [python3, pi.py]
nodes: 2
procsPerNode: 2
timeLimit: 10m
