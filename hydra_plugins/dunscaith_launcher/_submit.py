"""Runs a batch of a multirun as one sweep, and waits for what its members return."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from omegaconf import OmegaConf, open_dict

import dunscaith
from dunscaith import api
from dunscaith.errors import DunscaithError
from dunscaith.query.sweep import MemberStatus
from dunscaith.spec.document import Document
from dunscaith.spec.job import Job, Member
from dunscaith.spec.layers import node_of
from dunscaith.spec.members import gather
from dunscaith.spec.namespace import SWEEP
from dunscaith.spec.sweep import SweepLimits
from dunscaith.spec.words import Cause, State
from hydra_plugins.dunscaith_launcher._batch import Batch, load_return

log = logging.getLogger(__name__)

MEMBER = (sys.executable, "-m", "hydra_plugins.dunscaith_launcher._member")
NOT_OF_THE_JOB = (
    "_target_",
    "_recursive_",
    "root",
    "adapter",
    "acceptUnenforced",
    "acceptUnverified",
)


def run_as_sweep(batch: Batch, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
    setup_globals()
    hydra = batch.config.hydra
    configure_log(hydra.hydra_logging, hydra.verbose)
    (parent := Path(hydra.sweep.dir, ".dunscaith").absolute()).mkdir(parents=True, exist_ok=True)
    batch.save(directory := Path(mkdtemp(prefix=f"{batch.first_number}-", dir=parent)))
    terms, root = hydra.launcher, hydra.launcher.root
    sweep = dunscaith.submit(
        _sweep(batch, job_overrides, directory),
        root=root,
        adapter=terms.adapter,
        accept_unenforced=list(terms.acceptUnenforced),
        accept_unverified=list(terms.acceptUnverified),
        warn=log.warning,
    )
    log.info(f"Sweep {sweep.id} has {len(job_overrides)} members, and goes on if this program ends")
    for number, overrides in enumerate(job_overrides, batch.first_number):
        log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
    dunscaith.wait(sweep.id, root=root, warn=log.warning)
    members = dunscaith.results(sweep.id, root=root)
    return [_returned(directory, each, job_overrides[each.index]) for each in members]


def _sweep(batch: Batch, job_overrides: Sequence[Sequence[str]], directory: Path) -> Job:
    members, limits = [], []
    for number, overrides in enumerate(job_overrides, batch.first_number):
        config = batch.config_of(overrides)
        with open_dict(config):
            config.hydra.job.num = number
        keys: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
        limits = [each for each in keys["extensions"] if _is_sweep(each)]
        keys["extensions"] = [each for each in keys["extensions"] if not _is_sweep(each)]
        file = {key: value for key, value in keys.items() if key not in NOT_OF_THE_JOB}
        job = dunscaith.load(file | {"command": [*MEMBER, directory, *overrides]})
        pairs = (each.partition("=") for each in filter_overrides(overrides))
        members.append(Member({name.lstrip("+"): value for name, _, value in pairs}, job))
    return gather(members[0].job.name, members, _limits(limits))


def _is_sweep(extension: object) -> bool:
    return isinstance(extension, dict) and extension.get("namespace") == SWEEP.name


def _limits(extensions: list[object]) -> SweepLimits:
    """The axes are Hydra's, so a grid is refused."""
    document = Document("hydra.launcher", "sweep", node_of(extensions[0] if extensions else {}))
    given = document.check(SweepLimits, besides=["namespace"])
    document.finish()
    return SweepLimits().overlaid(api.settings().section(SWEEP)).overlaid(given)


def _returned(directory: Path, member: MemberStatus, overrides: Sequence[str]) -> JobReturn:
    """The member's state has the last word, since an attempt that was stopped returns too."""
    returned = None
    if member.state == State.SUCCEEDED:
        returned = load_return(directory, member.index)
    elif member.cause == Cause.NON_ZERO_EXIT:
        with suppress(Exception):  # not every exception can be read back
            found = load_return(directory, member.index)
            returned = found if found and found.status is JobStatus.FAILED else None
    error = DunscaithError(
        f"member {member.index} returned nothing: its state is {member.state}, and its cause "
        f"{member.cause}" + f"; see `dunscaith status {member.id}`" * bool(member.id)
    )
    return returned or JobReturn(overrides, status=JobStatus.FAILED, _return_value=error)
