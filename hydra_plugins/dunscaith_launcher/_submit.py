"""Runs a batch of a multirun as one sweep, and waits for what its members return."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from omegaconf import OmegaConf

import dunscaith
from dunscaith import api
from dunscaith.errors import BadInputError
from dunscaith.functions.archive import pack
from dunscaith.functions.future import JobFuture
from dunscaith.functions.worker import command
from dunscaith.spec.built_in import SWEEP
from dunscaith.spec.job import Job, MemberSpec
from dunscaith.spec.members import gather
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import node_of
from dunscaith.spec.sweep import SweepLimits
from hydra_plugins.dunscaith_launcher._batch import Batch
from hydra_plugins.dunscaith_launcher._config import ConfigFiles, MemberConfig, compose
from hydra_plugins.dunscaith_launcher._task import FAILED_RETURN, run_member

log = logging.getLogger(__name__)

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
    config: bytes
    returned: JobReturn | None = None


class Multirun:
    """Keeps what the batches of one multirun have in common."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._files = ConfigFiles(loader)
        self._name = os.urandom(4).hex()
        self._by_checkpoint: dict[str, _Trial] = {}
        self._moment = datetime.fromtimestamp(0).astimezone()

    def run(self, batch: Batch, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
        """Run a batch, and return what each of its sets of overrides gave."""
        setup_globals()
        hydra = batch.config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        Path(hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        trials, new, limits = list[_Trial](), list[_Trial](), list[object]()
        for number, overrides in enumerate(job_overrides, batch.first_number):
            member = self._compose(batch, overrides, number)
            job, limits = _job(member, [*command(f"{self._name}-{number}"), *overrides])
            trial = self._first_like(_Trial(number, overrides, job, member.encode()))
            trials.append(trial)
            if trial.number == number:
                new.append(trial)
            else:
                log.info(f"\t#{number} is #{trial.number} again, and shares its result")
        if new:
            _run_as_sweep(batch, new, _limits(limits))
        return [replace(each.returned) for each in trials if each.returned]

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


def _job(member: MemberConfig, argv: Sequence[str]) -> tuple[Job, list[object]]:
    """Return a member's job, and the `sweep` extensions that were among its keys."""
    member.freeze_now()
    try:
        keys: Any = OmegaConf.to_container(member.config.hydra.launcher, resolve=True)
    finally:
        setup_globals()
    limits = [each for each in keys["extensions"] if _is_sweep(each)]
    keys["extensions"] = [each for each in keys["extensions"] if not _is_sweep(each)]
    file = {key: value for key, value in keys.items() if key not in NON_JOB_KEYS}
    return dunscaith.load(file | {"command": argv}), limits


def _run_as_sweep(batch: Batch, trials: Sequence[_Trial], limits: SweepLimits) -> None:
    """Submit the trials, wait for them, and give each what its member returned."""
    members, launcher_config = [], batch.config.hydra.launcher
    for trial in trials:
        pairs = (each.partition("=") for each in filter_overrides(trial.overrides))
        members.append(MemberSpec({name.lstrip("+"): value for name, _, value in pairs}, trial.job))
    function = partial(run_member, batch, Singleton.get_state())
    calls = [(list(each.overrides), each.config) for each in trials]
    sweep = dunscaith.submit(
        gather(members[0].job.name, members, limits),
        root=launcher_config.root,
        adapter=launcher_config.adapter,
        accept_unenforced=list(launcher_config.acceptUnenforced),
        accept_unverified=list(launcher_config.acceptUnverified),
        warn=log.warning,
        function=pack(function, calls, members[0].job.file.work_dir),
    )
    log.info(f"Sweep {sweep.id} has {len(trials)} members, and goes on if this program ends")
    for trial in trials:
        log.info(f"\t#{trial.number} : {' '.join(filter_overrides(trial.overrides))}")
    dunscaith.wait(sweep, root=launcher_config.root, warn=log.warning)
    futures = dunscaith.futures(sweep, root=launcher_config.root)
    for trial, future in zip(trials, futures, strict=True):
        trial.returned = _returned(future, trial.overrides)


def _is_sweep(extension: object) -> bool:
    return isinstance(extension, dict) and extension.get("namespace") == SWEEP.name


def _limits(extensions: list[object]) -> SweepLimits:
    """Read the limits of the `sweep` extension. A grid is refused, since Hydra owns the axes."""
    document = Document("hydra.launcher", "sweep", node_of(extensions[0] if extensions else {}))
    given = document.check(SweepLimits, besides=["namespace"])
    document.finish()
    return SweepLimits().overlaid(api.settings().section(SWEEP)).overlaid(given)


def _returned(future: JobFuture[JobReturn], overrides: Sequence[str]) -> JobReturn:
    if (error := future.exception()) is None:
        return future.result()
    returned: JobReturn = vars(error).pop(FAILED_RETURN, JobReturn(overrides))
    return replace(returned, status=JobStatus.FAILED, _return_value=error)
