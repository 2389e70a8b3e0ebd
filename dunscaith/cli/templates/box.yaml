# A manifest, for `dunscaith launch`: nodes to enter with `dunscaith shell box`.
kind: box
name: box
ttl: 2h
# resources:
#   gpu: h100:1          # as `dunscaith gpus` lists them
# image: ./tools.sif
