"""Completes the jobs that stay up: a box, a dev server and a model server."""

from collections.abc import Mapping
from dataclasses import replace

from dunscaith.errors import BadInputError
from dunscaith.manifest.lower import plan, shell
from dunscaith.manifest.model import Ide, Kind, Manifest
from dunscaith.spec.job import Job
from dunscaith.spec.rules import Recovery, Rule
from dunscaith.spec.server import Server, Serving, Weights
from dunscaith.spec.settings import Settings
from dunscaith.spec.words import Action, Cause

WEIGHTS = "/home/model"
API_KEY = "DISPATCH_API_KEY"

KEEP_ALIVE = "while sleep 3600; do :; done"
# Apptainer keeps an image's ENTRYPOINT here.
ENTRYPOINT = "[ ! -x /.singularity.d/runscript ] || /.singularity.d/runscript || exit"

_REQUIRE_PROGRAM = 'command -v {0} >/dev/null || {{ echo "{0} is not on PATH; {1}"; exit 127; }}\n'
JUPYTER = _REQUIRE_PROGRAM.format("jupyter-lab", "pip install jupyterlab") + (
    'exec jupyter-lab --no-browser --ip=0.0.0.0 --port="$PORT" --ServerApp.port_retries=0'
)
CODE_SERVER = _REQUIRE_PROGRAM.format("code-server", "install it, as from conda-forge") + (
    "unset HASHED_PASSWORD\n"
    'exec code-server --bind-addr="0.0.0.0:$PORT" --auth=password --disable-telemetry '
    "--disable-update-check ."
)
VLLM = _REQUIRE_PROGRAM.format("vllm", "install it, or give serving a run in the settings") + (
    'exec vllm serve "$DISPATCH_MODEL_PATH" --served-model-name "$DISPATCH_MODEL_NAME" '
    '--host 127.0.0.1 --port "$PORT" --tensor-parallel-size "$PET_NPROC_PER_NODE"'
)
# Each IDE's script, a URL path that needs its token, and the variable that holds the token.
IDES = {
    Ide.JUPYTER: (JUPYTER, "/api/contents", "JUPYTER_TOKEN"),
    Ide.VSCODE: (CODE_SERVER, "/", "PASSWORD"),
}

FAIL_ON_EXIT = ("sh", "-c", '"$@" || exit; echo "the server has exited" >&2; exit 1', "serve")
REPLACEMENT_CAUSES = (
    Cause.NON_ZERO_EXIT,
    Cause.NODE_LOST,
    Cause.PREEMPTED,
    Cause.TIME_LIMIT,
    Cause.UNKNOWN,
)
REPLICA_RULES = (
    Rule(on=REPLACEMENT_CAUSES, action=Action.RESUBMIT, budget=1_000_000),
    Rule(on=(Cause.OUT_OF_MEMORY,), action=Action.RESUBMIT, budget=3),
    Rule(on=(Cause.LAUNCH_FAILED,), action=Action.ESCALATE),
)


def complete(manifest: Manifest, job: Job, settings: Settings) -> Job:
    """Give a job the command and the server that its kind needs. Raise BadInputError."""
    match manifest.kind:
        case Kind.JOB:
            return job
        case Kind.BOX:
            custom = manifest.image is not None and manifest.image not in settings.images.presets
            script = f"{ENTRYPOINT}; {KEEP_ALIVE}" if custom else KEEP_ALIVE
            return _with_command(replace(job, stays_up=True), ("sh", "-c", script))
        case Kind.DEV:
            script, path, key = IDES[manifest.dev.ide]
            within = settings.serving.ready_within
            server = Server(probe=path, ready_within=within, key_names=(key,), guarded=True)
            return _with_server(
                _with_command(replace(job, stays_up=True), ("sh", "-c", script)), server
            )
        case Kind.SERVE:
            return _replica(manifest, job, settings.serving)


def _replica(manifest: Manifest, job: Job, serving: Serving) -> Job:
    """Return the job that runs one replica of a model server."""
    image, run, volumes = manifest.image, manifest.run, job.launch.volumes
    env = {"DISPATCH_MODEL_NAME": manifest.serve.served_name or manifest.serve.model or ""}
    if manifest.serve.model:
        model = _model(manifest.serve.model, serving.models)
        image, run = image or model.image or serving.image, run or model.run or serving.run
        env["DISPATCH_MODEL_PATH"] = WEIGHTS if image else model.weights
        volumes += (f"{model.weights}:{WEIGHTS}:ro",) if image else ()
    if run is None and manifest.nodes > 1:
        raise BadInputError("a sharded replica needs a run of its own, here or in the settings")
    if run is None and manifest.serve.open:
        raise BadInputError("an open server needs a run of its own, which listens on 0.0.0.0:$PORT")
    file = {"env": {**job.file.env, **env}, "recovery": Recovery(rules=REPLICA_RULES)}
    job = replace(
        job,
        file=job.file.model_copy(update=file),
        implied_rules=len(REPLICA_RULES),
        launch=job.launch.model_copy(update={"image": image, "volumes": volumes}),
    )
    keys = (API_KEY, "VLLM_API_KEY")
    limits = serving.model_dump(include={"ready_within", "hung_after"})
    server = Server(probe="/health", key_names=keys, gated=not manifest.serve.open, **limits)
    return _with_server(_with_command(job, (*FAIL_ON_EXIT, *shell(run or VLLM, image))), server)


def _model(name: str, models: Mapping[str, Weights]) -> Weights:
    if name not in models:
        known = ", ".join(models) or "none"
        raise BadInputError(f'unknown model "{name}": the settings\' serving.models has {known}')
    return models[name]


def _with_command(job: Job, command: tuple[str, ...]) -> Job:
    file = job.file.model_copy(update={"command": command})
    return replace(job, file=file, plan=plan(command, file.gpus_per_node))


def _with_server(job: Job, server: Server) -> Job:
    for name in ("PORT", *server.key_names):
        if name in job.file.env or name in job.launch.secrets:
            raise BadInputError(f"dunscaith sets {name} for the server; remove yours")
    return replace(job, server=server)
