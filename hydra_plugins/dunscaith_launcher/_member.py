"""Runs a member that release 0.2 has submitted: python -m ..._member DIRECTORY OVERRIDE..."""

import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import cloudpickle
from hydra.core.utils import JobStatus

from dunscaith.records.disk import Disk
from hydra_plugins.dunscaith_launcher._config import recomposed
from hydra_plugins.dunscaith_launcher._task import is_first_rank, report, restore, run_task


def main(directory: Path, overrides: list[str]) -> None:
    with (directory / "batch.pickle").open("rb") as file:
        sys.path[:] = pickle.load(file)
        batch, singletons = pickle.load(file)
    restore(singletons)
    returned = run_task(batch, recomposed(batch, directory, overrides))
    # If the task has failed, its own error is the one to show.
    with suppress(*([Exception] if returned.status is JobStatus.FAILED else [])):
        if is_first_rank():
            path = directory / f"{os.environ['DISPATCH_SWEEP_INDEX']}.pickle"
            Disk().write(path, cloudpickle.dumps(returned), 0o600)
    report(returned)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
