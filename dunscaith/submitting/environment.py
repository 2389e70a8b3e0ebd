"""The variables, limits and umask that a job inherits from whoever submits it."""

import os
import resource
from collections.abc import Callable, Iterable, Mapping

# What belongs to the login host, its shell, or a job that the submitter is part of.
LOCAL_NAMES = frozenset(
    {
        *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
        *("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "TMPDIR", "XDG_RUNTIME_DIR"),
        *("HOSTNAME", "PWD", "OLDPWD", "SHLVL", "_", "ENVIRONMENT"),
        *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME"),
        *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
        *("MASTER_ADDR", "MASTER_PORT", "PYTHON_EXEC"),
    }
)
LOCAL_PREFIXES = ("SSH_", "DISPATCH_", "PET_", "TORCHELASTIC_", "PMI_", "PMIX_", "OMPI_COMM_")


def inherited(environ: Mapping[str, str], is_schedulers: Callable[[str], bool]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if not (name in LOCAL_NAMES or name.startswith(LOCAL_PREFIXES) or is_schedulers(name))
    }


def limits(names: Iterable[str]) -> dict[str, str]:
    """The umask, and these of `adapter.LIMITS`."""
    os.umask(umask := os.umask(0o077))  # it can be read only by setting it
    kinds = (f"RLIMIT_{name}" for name in names)
    soft = {kind: str(resource.getrlimit(getattr(resource, kind))[0]) for kind in kinds}
    return {"umask": f"{umask:03o}", **soft}
