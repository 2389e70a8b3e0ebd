# A manifest, for `dunscaith launch`. Then `dunscaith url notebook` and `dunscaith key notebook`.
kind: dev
name: notebook
ttl: 8h
dev:
  ide: jupyter           # or vscode; it must be on PATH, or in the image
# resources:
#   gpu: h100:1          # as `dunscaith gpus` lists them
# image: ./tools.sif
