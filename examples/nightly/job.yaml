# submit.sh submits this once a day.
name: nightly
command: [sh, -c, 'echo "evaluating on $(date +%F)"']
nodes: 1
timeLimit: 10m
recovery:
  rules:
    - on: [preempted, node-lost]
      action: resubmit
      budget: 3
