"""What each kind of manifest requires and refuses."""

from dunscaith.manifest.model import Kind, Manifest
from dunscaith.spec.reading.document import Document

_WITH_MOUNTS = (Kind.JOB, Kind.DEV, Kind.BOX)
_WITH_COMMAND = (Kind.JOB, Kind.SERVE)

# The keys that only some kinds take.
KINDS = {
    **dict.fromkeys(("workdir", "outputs", "outputs_s3", "share", "volumes"), _WITH_MOUNTS),
    **dict.fromkeys(("run", "nodes", "debug", "secrets", "priority"), _WITH_COMMAND),
    **dict.fromkeys(("max_restarts", "roles"), (Kind.JOB,)),
    "serve": (Kind.SERVE,),
    "dev": (Kind.DEV,),
}


def check_kind(document: Document, manifest: Manifest, has_secrets: bool) -> None:
    kind = manifest.kind
    for key, kinds in KINDS.items():
        if kind not in kinds and document.has(key):
            document.reject((key,), f"remove it; it is for {' or '.join(kinds)}, not {kind}")
    if kind not in KINDS["secrets"] and has_secrets and not manifest.secrets:
        document.reject(("secrets_file",), f"remove it, since a {kind} takes no secrets")
    if kind is Kind.JOB:
        _check_job(document, manifest)
    elif kind is Kind.SERVE:
        _check_serve(document, manifest)


def _check_job(document: Document, manifest: Manifest) -> None:
    if document.has("roles") and document.has("nodes"):
        document.reject(("nodes",), "remove it, since with roles each has its own replicas")
    if document.has("run"):
        return
    if not document.has("roles"):
        document.reject(("run",), "add it: the shell command, such as torchrun train.py")
    for at, role in enumerate(manifest.roles):
        if role.run is None:
            document.reject(("roles", at, "run"), "add it, or a run at the top for all roles")


def _check_serve(document: Document, manifest: Manifest) -> None:
    if document.is_valid("resources") and manifest.resources.gpu is None:
        document.reject(("resources", "gpu"), "add it, since a serve needs a GPU")
    for key, other in (("image", "run"), ("run", "image")):
        if document.has(other) and not document.has(key):
            document.reject((key,), f"add it, since a serve's {other} needs its {key}")
    if not document.is_valid("serve"):
        return
    serve, replicas = manifest.serve, manifest.serve.replicas
    if serve.model is None and not (document.has("image") or document.has("run")):
        document.reject(("serve", "model"), "add it, or an image and a run of your own")
    elif serve.model is None and serve.served_name is None:
        document.reject(("serve", "served_name"), "add it: the model's name on the API")
    if replicas.min > replicas.max:
        document.reject(("serve", "replicas", "min"), f"it is more than max, {replicas.max}")
    elif manifest.nodes > 1 and replicas.min != replicas.max:
        document.reject(("nodes",), "a sharded replica cannot scale; make min and max equal")
