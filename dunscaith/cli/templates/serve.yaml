# A manifest, for `dunscaith launch`. Then `dunscaith url chat` and `dunscaith key chat`.
kind: serve
name: chat
resources:
  gpu: gpu:1             # of any type; `dunscaith gpus` lists them
serve:
  model: qwen3-8b        # a name from the settings' serving.models
  replicas: {min: 1, max: 1}
# A server of your own, which listens on $PORT and must check $DISPATCH_API_KEY:
# image: ./server.sif
# run: python3 server.py --model /home/model --port "$PORT"
