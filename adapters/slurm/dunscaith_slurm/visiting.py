"""A visit as srun's options."""

import re
from collections.abc import Iterator

from dunscaith.adapter import Visit
from dunscaith.errors import BadInputError


def options(visit: Visit) -> Iterator[str]:
    yield f"--jobid={visit.handle.id}"
    if visit.role is not None:
        yield f"--het-group={visit.role}"
    yield from (f"--nodelist={visit.node}", "--nodes=1", "--ntasks=1", "--job-name=visit")
    yield from ("--overlap", "--mem=0", "--cpu-bind=none", "--mpi=none", "--export=ALL")
    yield from ("--chdir=/", "--quiet", "--pty" if visit.terminal else "--quit-on-interrupt")
    if visit.image:
        yield from _pyxis(visit, visit.image)


def _pyxis(visit: Visit, image: str) -> Iterator[str]:
    mounts = []
    for mount in visit.mounts:
        if re.search("[,:]", mount.source + mount.target):
            raise BadInputError(
                f"Pyxis cannot mount a path with a comma or a colon: {mount.source}"
            )
        mounts.append(f"{mount.source}:{mount.target}{':ro' * mount.read_only}")
    if image.startswith("docker://"):
        image = image.removeprefix("docker://")
        if "#" not in image:  # Enroot writes REGISTRY#IMAGE
            image = re.sub(r"^([^/]*[.:][^/]*)/", r"\1#", image)
    yield f"--container-image={image}"
    if visit.container:
        # Without no_exec, Pyxis would join a running container and ignore these mounts.
        yield f"--container-name={visit.container}:no_exec"
    if mounts:
        yield f"--container-mounts={','.join(mounts)}"
    yield from (f"--container-workdir={visit.work_dir}", "--no-container-entrypoint")
