# A manifest, for `dunscaith launch`. It runs as it is.
kind: job
name: hello
run: echo "hello from node $RANK of $WORLD_SIZE"
# nodes: 2
# resources:
#   gpu: h100:8          # as `dunscaith gpus` lists them
#   cpu: 64              # cores on each node
#   memory: 480          # GB on each node
# max_restarts: 3
# ttl: 8h
# workdir: .             # runs in a snapshot of this directory
# env:
#   SEED: 1
# secrets_file: .env.secrets
# image: ./train.sif     # the mounts below need an image
# outputs: /outputs      # for `dunscaith pull`
# volumes:
#   - datasets:/data     # a name from the settings
