"""dunscaith launch"""

from collections.abc import Iterator

import click

from dunscaith import api
from dunscaith.adapter import namespaces
from dunscaith.cli import options
from dunscaith.cli.submit import SubmitOptions, layer_options, submit_job, submit_options, warn
from dunscaith.cli.text import show, show_json
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.manifest.load import SUBJECT, read_manifest
from dunscaith.manifest.model import Kind, Replicas
from dunscaith.manifest.standing import complete
from dunscaith.spec.job import Job
from dunscaith.spec.reading.document import read_bytes
from dunscaith.spec.reading.layers import Override, flag, setting, variable

# The flags that each replace one key.
KEYS = {
    "kind": ("kind",),
    "name": ("name",),
    "gpu": ("resources", "gpu"),
    "ttl": ("ttl",),
    "volume": ("volumes",),
    "secrets_file": ("secrets_file",),
    "debug": ("debug",),
}


@click.command()
@click.argument("file", type=options.FILE, required=False)
@click.option("--kind", metavar="|".join(Kind), help="In place of the manifest's.")
@click.option("--gpu", metavar="TYPE[:COUNT]", help="As `dunscaith gpus` lists them.")
@click.option("--ttl", metavar="D", help="End it this long after launch.")
@click.option("--volume", metavar="NAME:PATH", multiple=True, help="In place of all the file's.")
@click.option("--debug", is_flag=True, help="Keep the nodes after a crash, for shell.")
@layer_options
@submit_options
def launch(
    file: str | None,
    flags: SubmitOptions,
    env: tuple[str, ...],
    secret: tuple[str, ...],
    sets: tuple[str, ...],
    **key_flags: str | bool | tuple[str, ...] | None,
) -> int:
    """Launch a manifest, and print its id. A FILE of - is stdin.

    --wait waits for a job to finish, and for a box, dev or serve to be ready.

    \b
    Example: dunscaith launch train.yaml --gpu h100:8 --env SEED=1
    """
    settings, data = api.settings(), read_bytes(SUBJECT, file) if file else b""
    overrides = [*_flags(key_flags, env, secret), *map(setting, sets)]
    assembly = read_manifest(data, file or "of flags", namespaces(), settings, overrides)
    manifest = assembly.manifest
    job = complete(manifest, assembly.job, settings)
    if manifest.kind is Kind.SERVE and not flags.dry_run:
        return _serve(job, manifest.serve.replicas, flags)
    return submit_job(job, flags, stays_up=manifest.kind is not Kind.JOB)


def _flags(
    key_flags: dict[str, str | bool | tuple[str, ...] | None],
    env: tuple[str, ...],
    secret: tuple[str, ...],
) -> Iterator[Override]:
    for name, value in key_flags.items():
        if value or value == "":
            yield flag(f"--{name.replace('_', '-')}", KEYS[name], value)
    yield from (variable("--env", ["env"], each) for each in env)
    yield from (variable("--secret", ["secrets"], each) for each in secret)


def _serve(job: Job, replicas: Replicas, flags: SubmitOptions) -> int:
    from dunscaith.cli.service import await_ready
    from dunscaith.groups.service import actions
    from dunscaith.groups.service.record import Bounds
    from dunscaith.groups.service.status import service_status
    from dunscaith.submitting.enqueue import approve

    if flags.key is not None or flags.again or flags.follow:
        raise BadInputError("--key, --again and --follow are for one job, and a serve has several")
    host, cool_down = options.host(), api.settings().serving.cool_down
    planned = api.plan(job, root=options.root(), key=None, adapter=flags.adapter, warn=warn)
    approve(host.root, planned)
    if replicas.max > max(replicas.min, 1) and not host.root.has_watcher(planned.job.cluster):
        warn(
            "only a reconcile scales it; "
            "run `dunscaith cron install`, or keep `dunscaith wait` running"
        )
    bounds = Bounds(name=job.name, min=replicas.min, max=replicas.max, cool_down=cool_down)
    try:
        service = actions.launch(host, planned, bounds)
    except DunscaithError as error:
        if error.job_id and not flags.as_json:
            show(error.job_id)
        raise
    if not flags.as_json:
        show(service.id)
    try:
        if flags.wait and replicas.min:
            await_ready(host, service, None)
    finally:
        if flags.as_json:
            show_json(service_status(host, service, ask_scheduler=False).model_dump(mode="json"))
    return 0
