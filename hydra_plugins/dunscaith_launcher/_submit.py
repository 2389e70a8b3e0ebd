"""Runs a batch of a multirun as one sweep, and waits for what its members return."""

import copy
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from omegaconf import DictConfig, OmegaConf

import dunscaith
from dunscaith import api
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.query.sweep import MemberStatus
from dunscaith.spec.job import Job, MemberSpec
from dunscaith.spec.members import gather
from dunscaith.spec.namespace import SWEEP
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import node_of
from dunscaith.spec.sweep import SweepLimits
from dunscaith.spec.words import Cause, State
from hydra_plugins.dunscaith_launcher._batch import Batch, load_return
from hydra_plugins.dunscaith_launcher._config import ConfigFiles, MemberConfig, compose

log = logging.getLogger(__name__)

MEMBER = (sys.executable, "-m", "hydra_plugins.dunscaith_launcher._member")
NON_JOB_KEYS = (
    "_target_",
    "_recursive_",
    "root",
    "adapter",
    "acceptUnenforced",
    "acceptUnverified",
)


@dataclass
class _Trial:
    """One set of overrides, and the member that runs it."""

    number: int
    overrides: Sequence[str]
    job: Job
    returned: JobReturn | None = None


class Multirun:
    """Keeps what the batches of one multirun have in common."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._files = ConfigFiles(loader)
        self._by_checkpoint: dict[str, _Trial] = {}
        self._moment = datetime.fromtimestamp(0).astimezone()

    def run(self, batch: Batch, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
        """Run a batch, and return what each of its sets of overrides gave."""
        setup_globals()
        hydra = batch.config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        parent = Path(hydra.sweep.dir, ".dunscaith").absolute()
        parent.mkdir(parents=True, exist_ok=True)
        batch.save(directory := Path(mkdtemp(prefix=f"{batch.first_number}-", dir=parent)))
        trials, new, limits = list[_Trial](), list[_Trial](), list[object]()
        for number, overrides in enumerate(job_overrides, batch.first_number):
            member = self._compose(batch, overrides, number)
            job, limits = _job(member, [*MEMBER, directory, *overrides])
            trials.append(trial := self._first_like(_Trial(number, overrides, job)))
            if trial.number == number:
                member.save(directory, len(new), overrides)
                new.append(trial)
            else:
                log.info(f"\t#{number} is #{trial.number} again, and shares its result")
        if new:
            _run_as_sweep(new, _limits(limits), hydra.launcher, directory)
        return [copy.copy(each.returned) for each in trials if each.returned]

    def _compose(self, batch: Batch, overrides: Sequence[str], number: int) -> MemberConfig:
        # A second apart, so that members which name a directory by the time do not share it.
        self._moment = max(datetime.now().astimezone(), self._moment + timedelta(seconds=1))
        with self._files.frozen():
            member = compose(batch, overrides, number, self._moment)
            self._files.read_alternatives(member.config)
        return member

    def _first_like(self, trial: _Trial) -> _Trial:
        """Return an earlier trial with the same overrides and checkpoint, or else this trial.

        A second run would only resume from the end of the first. A trial that has failed runs
        again.
        """
        if not (checkpoint := trial.job.file.checkpoint):
            return trial
        first = self._by_checkpoint.setdefault(place := os.path.normpath(checkpoint), trial)
        if differing := sorted({*first.overrides} ^ {*trial.overrides}):
            name = differing[0].partition("=")[0].lstrip("+~")
            raise BadInputError(
                f"jobs #{first.number} and #{trial.number} would share the checkpoint {place}; "
                f"put ${{{name}}} or ${{oc.select:hydra.job.num}} in it"
            )
        if first.returned and first.returned.status is not JobStatus.COMPLETED:
            self._by_checkpoint[place] = trial
        return self._by_checkpoint[place]


def _job(member: MemberConfig, command: Sequence[object]) -> tuple[Job, list[object]]:
    """Return a member's job, and the `sweep` extensions that were among its keys."""
    member.freeze_now()
    try:
        keys: Any = OmegaConf.to_container(member.config.hydra.launcher, resolve=True)
    finally:
        setup_globals()
    limits = [each for each in keys["extensions"] if _is_sweep(each)]
    keys["extensions"] = [each for each in keys["extensions"] if not _is_sweep(each)]
    file = {key: value for key, value in keys.items() if key not in NON_JOB_KEYS}
    return dunscaith.load(file | {"command": command}), limits


def _run_as_sweep(
    trials: Sequence[_Trial], limits: SweepLimits, launcher_config: DictConfig, directory: Path
) -> None:
    """Submit the trials, wait for them, and give each what its member returned."""
    members = []
    for trial in trials:
        pairs = (each.partition("=") for each in filter_overrides(trial.overrides))
        members.append(MemberSpec({name.lstrip("+"): value for name, _, value in pairs}, trial.job))
    sweep = dunscaith.submit(
        gather(members[0].job.name, members, limits),
        root=launcher_config.root,
        adapter=launcher_config.adapter,
        accept_unenforced=list(launcher_config.acceptUnenforced),
        accept_unverified=list(launcher_config.acceptUnverified),
        warn=log.warning,
    )
    log.info(f"Sweep {sweep.id} has {len(trials)} members, and goes on if this program ends")
    for trial in trials:
        log.info(f"\t#{trial.number} : {' '.join(filter_overrides(trial.overrides))}")
    dunscaith.wait(sweep, root=launcher_config.root, warn=log.warning)
    for trial, member in zip(
        trials, dunscaith.results(sweep, root=launcher_config.root), strict=True
    ):
        trial.returned = _returned(directory, member, trial.overrides)


def _is_sweep(extension: object) -> bool:
    return isinstance(extension, dict) and extension.get("namespace") == SWEEP.name


def _limits(extensions: list[object]) -> SweepLimits:
    """Read the limits of the `sweep` extension. A grid is refused, since Hydra owns the axes."""
    document = Document("hydra.launcher", "sweep", node_of(extensions[0] if extensions else {}))
    given = document.check(SweepLimits, besides=["namespace"])
    document.finish()
    return SweepLimits().overlaid(api.settings().section(SWEEP)).overlaid(given)


def _returned(directory: Path, member: MemberStatus, overrides: Sequence[str]) -> JobReturn:
    """Return what a member's task returned or raised.

    The member's state decides which, since an attempt that was stopped also returns a value.
    """
    returned = None
    if member.state == State.SUCCEEDED:
        returned = load_return(directory, member.index)
    elif member.cause == Cause.NON_ZERO_EXIT:
        with suppress(Exception):  # not every exception can be read back
            found = load_return(directory, member.index)
            returned = found if found and found.status is JobStatus.FAILED else None
    advice = f"; see `dunscaith status {member.id}`" if member.id else ""
    error = DunscaithError(
        f"member {member.index} returned nothing: its state is {member.state}, and its cause "
        f"{member.cause}{advice}"
    )
    return returned or JobReturn(overrides, status=JobStatus.FAILED, _return_value=error)
