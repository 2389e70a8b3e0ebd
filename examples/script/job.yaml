# A plain script that carries on from its own progress file: dunscaith submit job.yaml
name: count
command: [bash, count.sh, "10"]
nodes: 1
timeLimit: 10m
recovery:
  rules:
    - on: [non-zero-exit]
      action: restart
      budget: 2
