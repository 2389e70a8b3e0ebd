"""Builds srun's options for the step that `dunscaith exec` starts."""

import re
from collections.abc import Iterator

from dunscaith.adapter import ExecStep
from dunscaith.errors import BadInputError


def options(step: ExecStep) -> Iterator[str]:
    yield f"--jobid={step.handle.id}"
    if step.role is not None:
        yield f"--het-group={step.role}"
    yield from (f"--nodelist={step.node}", "--nodes=1", "--ntasks=1", "--job-name=visit")
    yield from ("--overlap", "--mem=0", "--cpu-bind=none", "--mpi=none", "--export=ALL")
    yield from ("--chdir=/", "--quiet", "--pty" if step.terminal else "--quit-on-interrupt")
    if step.image:
        yield from _pyxis(step, step.image)


def _pyxis(step: ExecStep, image: str) -> Iterator[str]:
    mounts = []
    for mount in step.mounts:
        if re.search("[,:]", mount.source + mount.target):
            raise BadInputError(
                f"Pyxis cannot mount a path with a comma or a colon: {mount.source}"
            )
        mounts.append(f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}")
    if image.startswith("docker://"):
        image = image.removeprefix("docker://")
        if "#" not in image:  # Enroot writes REGISTRY#IMAGE
            image = re.sub(r"^([^/]*[.:][^/]*)/", r"\1#", image)
    yield f"--container-image={image}"
    if step.container:
        # Without no_exec, Pyxis would join a running container and ignore these mounts.
        yield f"--container-name={step.container}:no_exec"
    if mounts:
        yield f"--container-mounts={','.join(mounts)}"
    yield from (f"--container-workdir={step.work_dir}", "--no-container-entrypoint")
