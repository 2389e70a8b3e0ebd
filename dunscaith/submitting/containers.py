"""Resolves a job's images and mounts against the settings."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dunscaith.errors import BadInputError
from dunscaith.records.job import Containers, Mount
from dunscaith.spec.job import Job
from dunscaith.spec.launch import parse_volume
from dunscaith.spec.settings import Images, Settings


def locate_image(given: str | None, images: Images) -> str | None:
    """Resolve an image's name to an absolute path, or to a reference with its scheme."""
    if given is None:
        return None
    image = images.presets.get(given, given)
    if re.match(r"[a-z-]+://|docker-(archive|daemon):|oci(-archive)?:", image):
        return image
    if image.startswith((".", "/")) or image.endswith((".sif", ".sqsh")):
        path = Path(image).absolute()
        if not (path.exists() or given in images.presets):
            raise BadInputError(f"image {given}: there is no {path}")
        return str(path)
    if not re.search("[/:#]", image):
        presets = _listing("images.presets", images.presets)
        raise BadInputError(
            f'image "{given}" is not a preset ({presets}); for a file write ./NAME, and for a '
            "registry's image write NAME:TAG"
        )
    return f"docker://{image}"


def containers(job: Job, settings: Settings) -> Containers | None:
    """Return the job's container runtime and mounts, or None if no part of it has an image."""
    launch, images = job.launch, settings.images
    without_image = [role.name for role, _ in job.roles if role.image is None]
    if without_image or not (job.roles or launch.image):
        keys = {"outputs": launch.outputs, "share": launch.share, "volumes": launch.volumes}
        if mounted := [key for key, value in keys.items() if value]:
            who = f"role {without_image[0]}" if without_image else "the job"
            raise BadInputError(f"{mounted[0]} is a mount, and {who} has no image; give it one")
        if len(without_image) == len(job.roles):
            return None
    names = [*job.file.env, *launch.secrets, *(name for role, _ in job.roles for name in role.env)]
    for name in (name for name in names if not (name.isascii() and name.isidentifier())):
        raise BadInputError(f'variable "{name}" cannot enter an image; use letters, digits and _')
    return Containers(
        runtime=images.runtime,
        program=images.program,
        gpu_flag=images.gpu_flag,
        mounts=tuple(_mounts(job, settings)),
        outputs=launch.outputs,
    )


def _mounts(job: Job, settings: Settings) -> Iterator[Mount]:
    if job.launch.share:
        if settings.share is None:
            raise BadInputError(
                "share has nothing to mount; name a directory as the settings' share"
            )
        yield Mount(source=settings.share, target=job.launch.share)
    for name, target, read_only in map(parse_volume, job.launch.volumes):
        if not (source := name if os.path.isabs(name) else settings.volumes.get(name)):
            raise BadInputError(
                f'there is no volume "{name}": {_listing("volumes", settings.volumes)}'
            )
        yield Mount(source=source, target=target, read_only=read_only)


def _listing(key: str, names: Iterable[str]) -> str:
    return f"the settings' {key} has {', '.join(names) or 'none'}"
