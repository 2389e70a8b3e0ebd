"""Reads a manifest, applies the command line's overrides, and validates the result."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dunscaith.frozen import frozen
from dunscaith.manifest import lower
from dunscaith.manifest.kinds import check_kind
from dunscaith.manifest.model import Kind, Manifest
from dunscaith.spec.job import Job
from dunscaith.spec.launch_checks import complete_launch
from dunscaith.spec.load import is_job_file
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.reading.document import Document, Elsewhere
from dunscaith.spec.reading.layers import VARIABLES, Override
from dunscaith.spec.reading.mistakes import KeyPath
from dunscaith.spec.settings import Settings
from dunscaith.spec.source import MANIFEST, source_of

SUBJECT = MANIFEST

_SECTIONS = {
    "resources": ("gpu", "cpu", "memory"),
    "serve": ("model", "served_name", "replicas"),
    "dev": ("ide",),
}
_ELSEWHERE = {
    key: Elsewhere(f"move it under {section}", (section, key))
    for section, keys in _SECTIONS.items()
    for key in keys
} | {"command": Elsewhere("write run, with one shell command")}


@frozen
class Assembly:
    """A valid manifest, and its job before `standing.complete` adds what its kind needs."""

    manifest: Manifest
    job: Job


def read_manifest(
    data: bytes,
    name: str,
    namespaces: Iterable[Namespace],
    settings: Settings,
    overrides: Sequence[Override] = (),
) -> Assembly:
    """Read a manifest and convert it to a job. Raise BadInputError for any mistake."""
    document = Document(SUBJECT, name, data)
    if is_job_file(document):
        raise document.refuse("this is a job file; run it with `dunscaith submit`")
    if not isinstance(document.value(), dict | None):
        raise document.refuse("write a mapping that has at least kind")
    written = document.root
    document.lay(overrides)
    _keep_text(document)
    document.refuse_bare_tilde("workdir", "write the directory's full path")
    manifest = document.check(Manifest, elsewhere=_ELSEWHERE, fallbacks={"kind": Kind.JOB})
    env, launch = complete_launch(
        document, lambda key: (key,), manifest.env, lower.launch(manifest, settings)
    )
    if document.is_valid("kind"):
        check_kind(document, manifest, bool(launch.secrets))
    document.finish()
    label = manifest.name or f"{manifest.kind}-{os.urandom(3).hex()}"
    job = lower.job(manifest, label, env, launch, namespaces, settings)
    source = source_of(SUBJECT, name, written, overrides) if data else None
    return Assembly(manifest, replace(job.read_from(name), source=source))


def _keep_text(document: Document) -> None:
    """Treat 42 or true as a string under the keys where only a string makes sense."""
    roles = document.value("roles")
    places: list[KeyPath] = [
        ("roles", at) for at in range(len(roles) if type(roles) is list else 0)
    ]
    for place in [(), *places]:
        for key in ("name", "description", "run", *VARIABLES):
            document.keep_text((*place, key))
    for path in (("serve", "model"), ("serve", "served_name")):
        document.keep_text(path)
